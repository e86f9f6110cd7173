"""Source names, keys and pulse matching for European XFEL's streams and files."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from hitfinder.detector.setup import EUXFEL_BAD_BITS

__all__ = [
    "DATA_KEYS",
    "MatchedPulses",
    "convert_mask_bits",
    "find_pulse_indices",
    "get_auxiliary_key",
    "get_pulse_id_key",
    "group_detector_sources",
    "match_field_pulses",
    "match_pulses",
    "split_field",
]

DATA_KEYS = ("image.data", "data.adc")
_MODULE_SOURCE_PATTERN = re.compile(
    r"([^/]+)/(?:DET|CORR)/(?:(\d\d?)CH\d|(?:JNGFR|MODULE_|RECEIVER-)(\d\d?)):.*"
)
_MODULE_COUNTS = {"AGIPD1M": 16, "AGIPD500K": 8, "LPD1M": 16, "DSSC1M": 16, "JF4M": 8, "JF1M": 2}
_AUXILIARY_KEYS = {
    "mask": ("image.mask", "data.mask"),
    "gain": ("image.gain", "data.gain"),
    "pulse": ("image.pulseId", "data.pulseId"),
    "cell": ("image.cellId", "data.memoryCell"),
}


def get_auxiliary_key(data_key: str, kind: str) -> str:
    """Return the key of the `kind` ("mask", "gain", "pulse" or "cell") for pixels at `data_key`."""
    return _AUXILIARY_KEYS[kind][data_key.startswith("data.")]


def get_pulse_id_key(key: str) -> str:
    """Return the key of the pulse ids that a source may record with the values under `key`."""
    return f"{key.partition('.')[0]}.pulseId"


def convert_mask_bits(bits: np.ndarray) -> np.ndarray:
    """Return the facility's mask `bits` as a uint8 mask channel; 1 = bad."""
    if bits.dtype.itemsize >= 4 and bits.dtype.kind != "f":
        bits = bits.astype(np.uint32, copy=False) & EUXFEL_BAD_BITS
    return (bits != 0).view(np.uint8)


def split_field(path: str, detector: str) -> tuple[str, str]:
    """Return (source, key) for the field `path`, SOURCE/KEY.

    A bare key gets the source `detector`.
    """
    source, _, key = path.rpartition("/")
    return source or detector, key


def group_detector_sources(
    sources: Iterable[str], selected_sources: Sequence[str]
) -> dict[str, list[str]]:
    """Return, by detector name, the names in `sources` in module order; "" for an absent module.

    An absent module keeps its index, so that the geometry still applies. `selected_sources` is
    `input.sources`: empty for all detectors, one detector's name, or an ordered list of sources.
    """
    present = sorted(sources, key=lambda name: ("/CORR/" in name, name))  # CORR overrides DET
    if len(selected_sources) == 1 and "/" not in selected_sources[0]:  # a detector's name
        return group_detector_sources(
            (name for name in present if name.startswith(f"{selected_sources[0]}/")), ()
        )
    if selected_sources:
        listed = [name if name in present else "" for name in selected_sources]
        detector = next(filter(None, selected_sources), "").partition("/")[0]
        return {detector: listed} if any(listed) else {}
    detectors: dict[str, list[str]] = {}
    numbered_modules: dict[str, dict[int, str]] = {}
    for source in present:
        if match := _MODULE_SOURCE_PATTERN.fullmatch(source):
            index = int(match[2]) if match[2] else max(int(match[3]) - 1, 0)
            numbered_modules.setdefault(match[1], {})[index] = source
        else:
            detectors[source] = [source]
    for name, modules in numbered_modules.items():
        module_count = next(
            (module_count for model, module_count in _MODULE_COUNTS.items() if model in name), None
        )
        # A single JUNGFRAU module is numbered after those of the instrument's other detectors.
        first = 0 if module_count and min(modules) < module_count else min(modules)
        stop = max(first + (module_count or 0), max(modules) + 1)
        detectors[name] = [modules.get(index, "") for index in range(first, stop)]
    return detectors


@dataclass(frozen=True, slots=True, eq=False)
class MatchedPulses:
    """Every frame that any module has, in order of train and pulse."""

    train_ids: np.ndarray
    pulse_ids: np.ndarray
    rows: np.ndarray  # (modules, frames): the frame's row in each module's data, or -1

    def format_event_id(self, frame: int) -> str:
        """Return "TRAIN:PULSE" for the frame at index `frame`."""
        return f"{self.train_ids[frame]}:{self.pulse_ids[frame]}"


def match_pulses(ids: Sequence[tuple[np.ndarray, np.ndarray]]) -> MatchedPulses:
    """Return the union of the modules' frames; `ids` has (train ids, pulse ids) for each module.

    Ids that a module repeats stay separate frames: the n-th is matched with the other modules'
    n-th.
    """
    trains, pulses = (
        np.concatenate([np.asarray(pair[column], np.uint64) for pair in ids]) for column in (0, 1)
    )
    sizes = [len(train_ids) for train_ids, _ in ids]
    modules = np.repeat(np.arange(len(ids)), sizes)
    rows = np.concatenate([np.arange(size) for size in sizes])
    order = np.lexsort((pulses, trains))  # stable, so modules and rows stay in order
    trains, pulses, modules, rows = (values[order] for values in (trains, pulses, modules, rows))
    is_new_pulse = _find_changes(trains) | _find_changes(pulses)
    position = np.arange(len(rows))
    repeat = position - np.maximum.accumulate(position * (is_new_pulse | _find_changes(modules)))
    keys = (np.cumsum(is_new_pulse) << 32) + repeat
    _, first_indices, frames = np.unique(keys, return_index=True, return_inverse=True)
    table = np.full((len(ids), len(first_indices)), -1, np.int32)
    table[modules, frames] = rows
    return MatchedPulses(trains[first_indices], pulses[first_indices], table)


def match_field_pulses(pulse_ids: np.ndarray, field_pulse_ids: np.ndarray) -> np.ndarray:
    """Return the index in `field_pulse_ids` of each of one train's `pulse_ids`, or -1."""
    frame_rows, field_rows = match_pulses(
        [(np.zeros(ids.size, np.uint64), ids.ravel()) for ids in (pulse_ids, field_pulse_ids)]
    ).rows
    indices = np.empty(len(pulse_ids), np.int64)
    indices[frame_rows[frame_rows >= 0]] = field_rows[frame_rows >= 0]
    return indices


def find_pulse_indices(pulse_ids: np.ndarray, values: np.ndarray, has_ids: bool) -> np.ndarray:
    """Return the index in `values` for each of one train's sorted `pulse_ids`, or -1.

    `values` is an array without pulse ids: one value for the train, or one for each pulse and then
    any padding. A frame's rank is its index only if no earlier frame was dropped, so all indices
    are -1 unless the ids and the length of `values` show where each frame belongs. `has_ids` is
    False where the detector records no ids, and `pulse_ids` are only ranks.
    """
    frame_count, value_count = len(pulse_ids), _count_unpadded_values(values)
    ranks, unknown = np.arange(frame_count), np.full(frame_count, -1)
    if len(values) == 1:
        return np.zeros_like(ranks)
    if frame_count in (len(values), value_count):
        return ranks
    offsets = (pulse_ids - pulse_ids[0]).astype(np.int64)
    if not has_ids or not np.diff(offsets).all():
        return unknown
    step = int(np.gcd.reduce(offsets)) or 1
    indices = offsets // step
    if indices[-1] + 1 in (len(values), value_count):  # the first and the last frame are present
        return indices
    if pulse_ids[0] != 0 or indices[-1] + 1 != frame_count:
        return unknown
    # Evenly spaced from pulse 0, which a detector that skips every other pulse would give too.
    excess = values[frame_count:]
    is_padded = len(excess) >= frame_count and bool((excess == excess[0]).all())
    if step == 1 or is_padded or value_count < 2 * frame_count - 1:
        return np.where(ranks < len(values), ranks, -1)
    return unknown


def _count_unpadded_values(values: np.ndarray) -> int:
    """Return the length of `values` less its padding: NaN, or a constant after measurements."""
    if values.dtype.kind != "f" or len(values) < 2:
        return len(values)
    if np.isnan(values[-1]):
        return len(np.trim_zeros(~np.isnan(values), "b"))
    count = len(np.trim_zeros(values != values[-1], "b"))
    # Flags and settings repeat their values, so their last run cannot be told from padding.
    is_measured = len(np.unique(values[:count])) > 2 and values[-1] not in values[:count]
    return count if is_measured and count < len(values) - 1 else len(values)


def _find_changes(values: np.ndarray) -> np.ndarray:
    """Return whether each of `values` differs from the previous one (the first, from the last)."""
    return values != np.roll(values, 1)
