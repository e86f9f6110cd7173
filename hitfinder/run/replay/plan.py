"""Dividing a replay into segments. The plan depends on the input alone, never on the workers."""

from dataclasses import dataclass
from math import ceil
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from hitfinder.config import Config
from hitfinder.detector import describe_detector, find_adjacent_geometry
from hitfinder.detector.setup import Setup
from hitfinder.errors import CorruptError, InputError
from hitfinder.frame import Frame
from hitfinder.indexing import IndexingContext, read_cell_file
from hitfinder.monitor.logs import log
from hitfinder.run.setups import create_stored_indexing, format_stored_geometry, log_new_notes
from hitfinder.serialization import compute_digest
from hitfinder.sources import FileRun, RunPart, open_run

__all__ = ["ReplayPlan", "Segment", "build_plan", "compute_input_hash"]

MAX_SEGMENT_FRAMES = 10_000
_MAX_FIRST_FRAME_ATTEMPTS = 100


@dataclass(frozen=True, eq=False)
class Segment:
    """Frames of one setup that share a calibration."""

    number: int  # from 1; it is the version of their context
    setup: Setup
    geometry: str | None  # the text of their hits.geom
    indices: np.ndarray
    indexing: IndexingContext | None = None  # before the geometry is refined


@dataclass(frozen=True)
class ReplayPlan:
    config: Config  # with any geometry file that was found beside the input
    segments: list[Segment]
    order_hash: str  # of which frame has which index
    input_hash: str  # of that, and of the absent inputs
    file_stamps: list[tuple[int, int]]  # the size and modification time of each part's file
    frame_count: int
    pixel_count: int
    absent_inputs: list[str]


def compute_input_hash(run: FileRun) -> str:
    """Return a hash of the order of the frames of `run`, and of its absent parts."""
    return compute_digest(_compute_order_hash(run), run.missing_parts)


def build_plan(inputs: list[Path], config: Config) -> ReplayPlan:
    """Return the plan for `inputs`. Without a geometry in `config`, one beside them is tried."""
    geometry_path = None if config.detector.geometry else find_adjacent_geometry(inputs[0])
    if geometry_path is None:
        return _divide_input(inputs, config)
    config_with_geometry = replace(
        config, detector=replace(config.detector, geometry=geometry_path)
    )
    try:
        plan = _divide_input(inputs, config_with_geometry)
    except InputError:
        plan_without_geometry = _divide_input(inputs, config)
        try:  # again, so that a temporary I/O error is not taken for a geometry that does not fit
            plan = _divide_input(inputs, config_with_geometry)
        except InputError as error:
            log.warning("not using %s, which lies beside the input: %s", geometry_path, error)
            return plan_without_geometry
    log.info("using the geometry %s, which lies beside the input", geometry_path)
    return plan


def _compute_order_hash(run: FileRun) -> str:
    return compute_digest([(part.path.resolve(), part.series, part.stop) for part in run.parts])


def _divide_input(inputs: list[Path], config: Config) -> ReplayPlan:
    """Return the plan that groups the frames of `inputs` by setup, and then into segments."""
    groups: dict[str, tuple[Setup, str | None, list[np.ndarray]]] = {}  # by setup hash
    setup_hashes: dict[str, str] = {}  # by metadata hash; describing a setup reads files
    notes: list[str] = []
    cell = read_cell_file(config.indexing.cell) if config.indexing.cell else None
    indexing_contexts: dict[Setup, IndexingContext | None] = {}
    with open_run(inputs, config.input, config.detector) as run:
        for part in run.parts:
            metadata = part.metadata
            metadata_hash = compute_digest(part.shape, part.dtype, metadata)
            if metadata_hash not in setup_hashes:
                frame = _read_first_frame(run, part)
                sample = frame.image if frame.channels else None
                description = describe_detector(
                    part.shape, part.dtype, metadata, config.detector, sample
                )
                geometry = format_stored_geometry(description, frame.fields, frame.channels)
                setup_hashes[metadata_hash] = compute_digest(description.setup, geometry)
                groups.setdefault(setup_hashes[metadata_hash], (description.setup, geometry, []))
                indexing_contexts[description.setup] = create_stored_indexing(
                    cell, description, geometry
                )
                notes += description.notes
            _, _, index_ranges = groups[setup_hashes[metadata_hash]]
            index_ranges.append(np.arange(part.start, part.stop))
        order_hash, input_hash = _compute_order_hash(run), compute_input_hash(run)
        file_stamps = [_read_file_stamp(part.path) for part in run.parts]
    log_new_notes(notes, set())
    segments: list[Segment] = []
    for setup, geometry, index_ranges in groups.values():
        indices = np.concatenate(index_ranges)
        for segment_indices in np.array_split(indices, ceil(len(indices) / MAX_SEGMENT_FRAMES)):
            number, indexing = len(segments) + 1, indexing_contexts[setup]
            segments.append(Segment(number, setup, geometry, segment_indices, indexing))
    return ReplayPlan(
        config,
        segments,
        order_hash,
        input_hash,
        file_stamps,
        frame_count=len(run),
        pixel_count=sum(len(s.indices) * s.setup.shape[0] * s.setup.shape[1] for s in segments),
        absent_inputs=run.missing_parts,
    )


def _read_file_stamp(path: Path) -> tuple[int, int]:
    """Return the size and the modification time of `path`.

    Raises InputError if it is unreadable.
    """
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; repeat the command") from None
    return status.st_size, status.st_mtime_ns


def _read_first_frame(run: FileRun, part: RunPart) -> Frame:
    """Return the first readable frame of `part`, or an empty frame if none is found."""
    for index in range(part.start, min(part.stop, part.start + _MAX_FIRST_FRAME_ATTEMPTS)):
        try:
            return run.read_frame(index)
        except CorruptError:
            continue
    return Frame("", "", {})
