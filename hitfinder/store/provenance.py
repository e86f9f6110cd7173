"""Reading the settings and the model hash that an output directory's files record."""

from contextlib import suppress
from pathlib import Path

import h5py
import msgspec

from hitfinder.detector.hdf5 import HDF5_ERRORS
from hitfinder.store import journal
from hitfinder.store.journal import Provenance
from hitfinder.store.paths import PROCESS_PATH, UNFINISHED_DIRECTORY

__all__ = ["read_latest_provenance"]


class _SummaryProvenance(msgspec.Struct):
    model_hash: str
    settings: msgspec.Raw


def read_latest_provenance(directory: Path) -> Provenance | None:
    """Return the provenance of the newest journal, CXI file or summary.json that records one."""
    patterns = f"{UNFINISHED_DIRECTORY}/frames_*.journal", "frames_*.cxi", "summary.json"
    paths = [path for pattern in patterns for path in directory.glob(pattern) if path.exists()]
    for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns, reverse=True):
        with suppress(*HDF5_ERRORS, msgspec.DecodeError):
            provenance = _read_provenance(path)
            if provenance and provenance.model_hash:
                return provenance
    return None


def _read_provenance(path: Path) -> Provenance | None:
    """Return the provenance in the journal, summary.json or CXI file at `path`, if any."""
    if path.suffix == ".journal":
        contents = journal.read_journal(path)
        return contents.header.provenance if contents else None
    if path.suffix == ".json":
        summary = msgspec.json.decode(path.read_bytes(), type=_SummaryProvenance)
        return Provenance(0, bytes(summary.settings).decode(), summary.model_hash)
    with h5py.File(path) as file:
        process = file[PROCESS_PATH]
        settings, model_hash = (process[name].asstr()[()] for name in ("settings", "model_hash"))
        return Provenance(int(process["settings_version"][()]), settings, model_hash)
