"""The setups of a live run: each one's calibrator, self-test, warm-up and current context."""

import shlex
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np

from hitfinder.classify import Learner
from hitfinder.config import Config
from hitfinder.config.detector import DetectorSettings
from hitfinder.detector import DetectorDescription, describe_detector
from hitfinder.detector.context import Context
from hitfinder.detector.setup import Metadata, Setup
from hitfinder.errors import InputError, format_exception
from hitfinder.indexing import IndexingContext, read_cell_file
from hitfinder.monitor.counters import Fault
from hitfinder.monitor.logs import log
from hitfinder.pipeline.calibration import CalibrationUpdate, OnlineCalibrator
from hitfinder.pipeline.self_test import TrialWindow
from hitfinder.run.live.geometry_refiner import GeometryRefiner
from hitfinder.run.messages import (
    BindingRequest,
    FrameObserved,
    RemoveSetup,
    SetContext,
    StrongFrameFound,
    SupervisorMessage,
    TrialsCompleted,
)
from hitfinder.run.recorder import RunRecorder
from hitfinder.run.setups import create_stored_indexing, format_stored_geometry, log_new_notes
from hitfinder.serialization import compute_digest
from hitfinder.store.masks import save_mask
from hitfinder.store.output_directory import OutputDirectory
from hitfinder.store.rows import Row
from hitfinder.transport.indexer_feed import DATA_KEY, PEAKS_KEY, get_beam_values
from hitfinder.veto import VetoStatus

__all__ = ["ContextRegistry"]

_MAX_SETUPS = 8
_MAX_CACHED_DESCRIPTIONS = 64
_MAX_QUEUED_OBSERVATIONS = 2 * Learner.EPOCH_FRAMES
_ONLINE_INDEXER_FLAGS = (
    *("--zmq-request=next", "--data-format=msgpack", "--peaks=msgpack"),
    *("--multi", "--no-revalidate"),
    *("--copy-header=file", "--copy-header=slot"),  # these link each result to a stored frame
)


@dataclass(eq=False)
class _SetupEntry:
    message: SetContext  # the latest one
    calibrator: OnlineCalibrator
    geometry: str | None  # the text of its hits.geom
    refiner: GeometryRefiner
    is_calibrated: bool = False  # a calibration from a complete epoch has been published
    warmup_versions: set[int] = field(default_factory=set)  # of its contexts during the warm-up
    warmup_frame_count: int = 0
    trials: TrialWindow = field(default_factory=TrialWindow)
    min_trial_version: int = 0  # trials under earlier contexts no longer count


class ContextRegistry:
    """Sends each new context to the workers through `broadcast_message`."""

    def __init__(
        self,
        config: Config,
        directory: OutputDirectory,
        recorder: RunRecorder,
        broadcast_message: Callable[[SupervisorMessage], None],
    ) -> None:
        self._config = config
        self._directory = directory
        self._recorder = recorder
        self._broadcast_message = broadcast_message
        self._entries: dict[str, _SetupEntry] = {}  # by setup hash, least recently used first
        # Describing a setup reads the user's files, which may be half edited. So the results are
        # cached, by the hash of the request, until a reload.
        self._setup_hashes: dict[str, str] = {}
        self._last_request: tuple[BindingRequest, Metadata | None] | None = None
        self._logged_notes: set[str] = set()
        # Calibrating can take seconds, during which the event loop must go on logging rows.
        self._thread = ThreadPoolExecutor(1)
        self._calibration_steps: deque[tuple[_SetupEntry, Future[CalibrationUpdate | None]]]
        self._calibration_steps = deque()
        self._mask_writes: deque[Future[None]] = deque()
        self._cell = read_cell_file(config.indexing.cell) if config.indexing.cell else None
        self._refinement_thread = ThreadPoolExecutor(
            1
        )  # a failing search must delay no calibration

    def register_setup(self, request: BindingRequest, metadata: Metadata | None) -> int:
        """Return the id of the setup for `request` and `metadata`; a new one is broadcast first.

        Beyond `_MAX_SETUPS`, the least recently used setup is removed from all workers.
        """
        _, shape, dtype = request.layout
        names = request.field_names, request.channel_names
        request_hash = compute_digest(shape, dtype, names, metadata)
        setup_hash = self._setup_hashes.get(request_hash, "")
        if setup_hash not in self._entries:
            description, geometry = self._describe_setup(request, metadata)
            if len(self._setup_hashes) > _MAX_CACHED_DESCRIPTIONS:
                self._setup_hashes.clear()
            setup_hash = compute_digest(description.setup, geometry)
            self._setup_hashes[request_hash] = setup_hash
            if setup_hash not in self._entries:
                self._entries[setup_hash] = self._create_entry(description, geometry, request)
        entry = self._entries[setup_hash] = self._entries.pop(setup_hash)
        if len(self._entries) > _MAX_SETUPS:
            oldest = self._entries.pop(next(iter(self._entries)))
            self._broadcast_message(RemoveSetup(oldest.message.setup_id))
        self._last_request = request, metadata
        self._recorder.record_veto_status(entry.trials.get_status())
        return entry.message.setup_id

    def get_context_messages(self) -> list[SetContext]:
        """Return the current context of every setup, for a worker that has just started."""
        return [entry.message for entry in self._entries.values()]

    def validate_settings(self, settings: DetectorSettings) -> None:
        """Raise InputError unless `settings` fit the most recent layout."""
        if self._last_request:
            request, metadata = self._last_request
            describe_detector(
                request.layout.shape, np.dtype(request.layout.dtype), metadata, settings
            )

    def apply_config(self, config: Config, *, has_model_changed: bool) -> None:
        """Describe setups afresh with `config`; if `has_model_changed`, repeat the self-tests."""
        for entry in self._entries.values() if has_model_changed else ():
            self._publish_context(entry, reset_self_test=True)
        self._config = config
        self._setup_hashes.clear()
        self._logged_notes.clear()

    def add_observation(self, message: FrameObserved) -> None:
        """Queue the observation in `message` for its setup's calibrator, unless that is behind."""
        entry = self._find_entry(message.key)
        if entry and len(self._calibration_steps) < _MAX_QUEUED_OBSERVATIONS:
            step = self._thread.submit(entry.calibrator.add_observation, message.observation)
            self._calibration_steps.append((entry, step))

    def add_trials(self, message: TrialsCompleted) -> None:
        """Count the trials in `message`, and broadcast any change of the veto's state."""
        entry = self._find_entry(message.key)
        if (
            not entry
            or entry.message.is_learning
            or message.context_version < entry.min_trial_version
        ):
            return
        entry.trials.add_trials(message.trials)
        status, previous = entry.trials.get_status(), entry.message.context.veto
        self._recorder.record_veto_status(status)
        if not previous or status.state != previous.state:
            self._publish_context(entry)

    def add_strong_frame(self, message: StrongFrameFound) -> None:
        if entry := self._find_entry(message.setup_id):
            entry.refiner.add_frame(message.frame)

    def count_warmup_frames(self, rows: list[Row]) -> None:
        """Count `rows` toward the warm-up of their setups, and end each warm-up that is over."""
        for entry in self._entries.values():
            if entry.message.is_warming_up:
                entry.warmup_frame_count += sum(r.context in entry.warmup_versions for r in rows)
                if not self._is_warming_up(entry):
                    entry.message.is_warming_up = False
                    self._broadcast_message(entry.message)

    def publish_calibrations(self) -> None:
        """Broadcast a new context for each calibration and refinement that has finished."""
        while self._calibration_steps and self._calibration_steps[0][1].done():
            entry, step = self._calibration_steps.popleft()
            if (update := step.result()) and entry in self._entries.values():
                self._publish_update(entry, update)
        while self._mask_writes and self._mask_writes[0].done():
            self._mask_writes.popleft().result()
        for entry in self._entries.values():
            indexing, context = entry.message.indexing, entry.message.context
            if indexing and (refined := entry.refiner.poll_refinement(indexing, context)):
                self._adopt_indexing(entry, refined)
                self._publish_context(entry)

    def close(self) -> None:
        for _, step in self._calibration_steps:
            step.cancel()
        self._thread.shutdown()
        self._refinement_thread.shutdown(wait=False, cancel_futures=True)

    def _adopt_indexing(self, entry: _SetupEntry, indexing: IndexingContext) -> None:
        """Prepare the solution files for `indexing`, and put it in the message of `entry`."""
        message = entry.message
        message.indexing = indexing
        self._directory.register_indexing(
            message.list_name, entry.geometry or "", indexing, is_final=False
        )
        self._recorder.record_geometry(message.context, indexing)

    def _start_indexing(self, entry: _SetupEntry, description: DetectorDescription) -> None:
        """Index the frames of `entry` if there is a cell, from its list's latest refinement."""
        try:
            indexing = create_stored_indexing(self._cell, description, entry.geometry)
        except InputError as error:
            self._recorder.record_fault(Fault.INDEXING, f"frames are not indexed: {error}")
            return
        if indexing:
            for item in self._directory.state.solution_sets:
                if (item.list_name, item.cell) == (entry.message.list_name, indexing.cell):
                    indexing = replace(indexing, refinement=item.refinement)
            self._adopt_indexing(entry, indexing)

    def _find_entry(self, setup_id: int) -> _SetupEntry | None:
        return next((e for e in self._entries.values() if e.message.setup_id == setup_id), None)

    def _is_warming_up(self, entry: _SetupEntry) -> bool:
        """Return True until `entry` is calibrated and has had `live.warmup_frames`; 0 disables."""
        min_frame_count = self._config.live.warmup_frames
        is_warm = entry.is_calibrated and entry.warmup_frame_count >= min_frame_count
        return min_frame_count > 0 and not is_warm

    def _publish_update(self, entry: _SetupEntry, update: CalibrationUpdate) -> None:
        """Broadcast the calibration in `update` for `entry`, and save its mask if that changed."""
        self._recorder.record_calibration(update)
        message, calibration = entry.message, update.calibration
        previous = message.context.calibration
        has_restarted = update.restart_count != message.restart_count
        message.context = replace(message.context, calibration=calibration)
        message.is_learning, message.restart_count = update.is_learning, update.restart_count
        entry.is_calibrated |= bool(calibration.frames) and not update.is_learning
        self._publish_context(entry, reset_self_test=has_restarted)
        if not update.is_learning:
            self._recorder.record_geometry(message.context, message.indexing)
        if not (previous and np.array_equal(previous.bad_pixels, calibration.bad_pixels)):
            arguments = self._directory.path, message.list_name, message.context
            self._mask_writes.append(self._thread.submit(save_mask, *arguments))

    def _publish_context(self, entry: _SetupEntry, *, reset_self_test: bool = False) -> None:
        """Broadcast the context of `entry` under a new version, with the self-test's status."""
        message, version = entry.message, self._directory.increment_counter("context")
        if reset_self_test:
            entry.trials, entry.min_trial_version = TrialWindow(), version
            self._recorder.record_veto_status(VetoStatus())
        message.context = replace(message.context, version=version, veto=entry.trials.get_status())
        if message.is_warming_up:
            message.is_warming_up = self._is_warming_up(entry)
            entry.warmup_versions.add(version)
        self._broadcast_message(message)

    def _describe_setup(
        self, request: BindingRequest, metadata: Metadata | None
    ) -> tuple[DetectorDescription, str | None]:
        """Return the description of the setup for `request`, and the text of its hits.geom.

        Any failure is recorded as a fault, and gives a setup whose frames are unclassified.
        """
        series, shape, dtype = request.layout
        try:
            description = describe_detector(shape, np.dtype(dtype), metadata, self._config.detector)
            geometry = format_stored_geometry(
                description, request.field_names, request.channel_names
            )
        except Exception as error:  # noqa: BLE001  # whatever the cause, the frames must be stored
            reason = str(error) if isinstance(error, InputError) else format_exception(error)
            fault = f"series {series} is stored unclassified: {reason}"
            self._recorder.record_fault(Fault.SETUP, fault)
            return DetectorDescription(Setup(shape, np.dtype(dtype), unjudgeable=reason), []), None
        if len(self._logged_notes) > _MAX_CACHED_DESCRIPTIONS:
            self._logged_notes.clear()
        log_new_notes(description.notes, self._logged_notes)
        return description, geometry

    def _create_entry(
        self, description: DetectorDescription, geometry: str | None, request: BindingRequest
    ) -> _SetupEntry:
        """Return a new, uncalibrated entry for `description`, and broadcast its first context.

        This allocates the setup's id, and creates its lists and its `geometry` file.
        """
        setup = description.setup
        setup_id = self._directory.increment_counter("context")  # also its first context's version
        list_name = (
            "unjudged" if setup.unjudgeable else self._directory.register_layout(setup, geometry)
        )
        if (url := self._config.live.indexer) and not setup.unjudgeable:
            self._write_online_geometry(description, request.field_names, list_name, url)
        message = SetContext(
            setup_id, Context(setup, None, setup_id, VetoStatus()), list_name, is_learning=True
        )
        refiner = GeometryRefiner(self._refinement_thread, self._recorder)
        entry = _SetupEntry(
            message, OnlineCalibrator(setup), geometry, refiner, warmup_versions={setup_id}
        )
        self._start_indexing(entry, description)
        message.is_warming_up = self._is_warming_up(entry)
        self._broadcast_message(message)
        return entry

    def _write_online_geometry(
        self,
        description: DetectorDescription,
        field_names: tuple[str, ...],
        list_name: str,
        url: str,
    ) -> None:
        """Write the geometry for frames served at `url`, and log the command that indexes them."""
        keys = {name: name for name in (*field_names, *get_beam_values(description.setup))}
        if geometry := description.format_geometry(DATA_KEY, PEAKS_KEY, None, keys):
            path = self._directory.add_geometry(list_name.replace("hits", "online"), geometry)
            files = "-g", str(path), "-o", str(self._directory.path / f"{list_name}.stream")
            command = ["indexamajig", f"--zmq-input={url}", *_ONLINE_INDEXER_FLAGS, *files]
            log.info("to index live: %s", shlex.join(command))
