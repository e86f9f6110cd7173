"""Weights files: safetensors, with the model's metadata in the header."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from hitfinder.config.model import ModelSettings
from hitfinder.errors import InputError

__all__ = ["BLANK_SHARES", "ModelMetadata", "compute_model_hash", "read_weights", "write_weights"]

FORMAT_VERSION = 1
BLANK_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
_MAX_THRESHOLD_ODDS = 10
_SHIPPED_DIRECTORY = Path(__file__).with_name("weights")


@dataclass(frozen=True, slots=True)
class ModelMetadata:
    """The metadata in a weights file. Its field names are part of the file format."""

    architecture: str
    classes: tuple[str, ...]
    preprocessing: dict[str, float]
    # For increasing fractions of held-out simulated blanks, the score that they exceeded
    blank_shares: tuple[float, ...]
    thresholds: tuple[float, ...]
    command: str  # the command line that wrote the file
    format_version: int = FORMAT_VERSION

    def compute_threshold(self, blank_share: float) -> float:
        """Return the score that the fraction `blank_share` of held-out blanks exceeded.

        The result is capped, so that a few hard or mislabelled blanks cannot make the model veto
        frames that it classifies as hits with high confidence.
        """
        upper_limit = np.log(
            max(_MAX_THRESHOLD_ODDS, 0.1 / blank_share)
        )  # higher only for a strict share
        fitted = np.interp(np.log(blank_share), np.log(self.blank_shares), self.thresholds)
        return float(min(fitted, upper_limit))


def _find_weights_file(name: str) -> Path:
    """Return the path of the shipped model or the file `name`, or raise InputError."""
    shipped = {path.stem: path for path in _SHIPPED_DIRECTORY.glob("*.safetensors")}
    path = shipped.get(name, Path(name))
    if not path.is_file():
        names = ", ".join(sorted(shipped))
        raise InputError(f"there is no model {name!r}; give a weights file, or one of: {names}")
    return path


def read_weights(name: str) -> tuple[ModelMetadata, dict[str, np.ndarray]]:
    """Return the metadata and tensors of the shipped model or weights file `name`.

    Raises InputError if the file is missing, invalid, too new or has non-finite weights.
    """
    path = _find_weights_file(name)
    try:
        with safe_open(path, "np") as file:
            metadata = msgspec.json.decode((file.metadata() or {})["hitfinder"], type=ModelMetadata)
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError, KeyError, TypeError, msgspec.DecodeError) as error:
        raise InputError(f"{path} is not a weights file; `hitfinder train` makes one") from error
    if metadata.format_version > FORMAT_VERSION:
        raise InputError(f"{path} was made by a newer hitfinder; upgrade this one")
    if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
        raise InputError(f"{path} holds weights that are not finite; train the model again")
    return metadata, tensors


def write_weights(path: Path, metadata: ModelMetadata, tensors: dict[str, np.ndarray]) -> None:
    """Write `tensors` to the safetensors file `path`, with `metadata` in its header."""
    path.write_bytes(save(tensors, {"hitfinder": msgspec.json.encode(metadata).decode()}))


def compute_model_hash(settings: ModelSettings) -> str:
    """Return the SHA-256 of the weights file in `settings`, or raise InputError if invalid."""
    read_weights(settings.name)
    return hashlib.sha256(_find_weights_file(settings.name).read_bytes()).hexdigest()
