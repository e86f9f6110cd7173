"""Wire protocols and file readers."""

from hitfinder.sources.files import open_run
from hitfinder.sources.files.run import FileRun, RunPart
from hitfinder.sources.wire import PROTOCOLS, StreamProtocol, create_protocol

__all__ = ["PROTOCOLS", "FileRun", "RunPart", "StreamProtocol", "create_protocol", "open_run"]
