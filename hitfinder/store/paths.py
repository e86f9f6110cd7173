"""The names of files in the output directory, and of data sets in a CXI file."""

from urllib.parse import quote

__all__ = [
    "CONSTANTS_DIRECTORY",
    "DATA_PATH",
    "FRAME_LOG",
    "MASKS_DIRECTORY",
    "MASK_PATH",
    "PEAKS_PATH",
    "PROCESS_PATH",
    "REJECTED_DIRECTORY",
    "REPROCESSING_CONFIG",
    "STATE_DIRECTORY",
    "UNFINISHED_DIRECTORY",
    "get_channel_path",
    "get_field_path",
]

CONSTANTS_DIRECTORY = "constants"  # copies of the dark and gain map used for raw frames
FRAME_LOG = "frames.csv"
MASKS_DIRECTORY = "masks"
REJECTED_DIRECTORY = "rejected"  # messages that could not be decoded
REPROCESSING_CONFIG = "unjudged.toml"  # the settings for a replay of unjudged.lst
UNFINISHED_DIRECTORY = "unfinished"  # NAME.part and NAME.journal, until they become NAME.cxi
STATE_DIRECTORY = ".hitfinder"

DATA_PATH = "/entry_1/data_1/data"
MASK_PATH = "/entry_1/data_1/mask"
PEAKS_PATH = "/entry_1/result_1"
PROCESS_PATH = "/entry_1/process_1"


def get_channel_path(channel_index: int) -> str:
    """Return the HDF5 path of the images of `channel_index`; channel 0 is at DATA_PATH."""
    return f"/entry_1/data_{channel_index + 1}/data"


def get_field_path(name: str) -> str:
    """Return the HDF5 path of the per-frame field `name`, escaped since a stream may supply it."""
    return f"/entry_1/fields/{quote(name, safe='').replace('.', '%2E') or '%'}"
