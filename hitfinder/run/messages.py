"""The messages between a supervisor and its workers. Only their plot updates carry frames."""

from pathlib import Path
from typing import Literal, NamedTuple, Self

from msgspec import Struct

from hitfinder.classify import Observation
from hitfinder.config import Config
from hitfinder.config.model import ModelSettings
from hitfinder.detector.context import Context
from hitfinder.errors import HitfinderError, create_error
from hitfinder.indexing import FrameCandidates, IndexingContext
from hitfinder.monitor.counters import Fault
from hitfinder.monitor.plot_update import PlotUpdate
from hitfinder.pipeline.self_test import FrameSurvey, Trial, TrialRound
from hitfinder.sources.events import Train
from hitfinder.store.output_directory import CompletedFile
from hitfinder.store.rows import Row
from hitfinder.transport.series_messages import SeriesEnded, SeriesStarted

__all__ = [
    "FRAME_INDICES_PER_WORKER",
    "SAMPLE_ACTIONS",
    "Arrival",
    "BindLayout",
    "BindingRequest",
    "CommitReload",
    "FrameObserved",
    "FrameSurveyed",
    "Job",
    "Layout",
    "LiveSource",
    "LoadModel",
    "PrepareReload",
    "ProtocolDetected",
    "ReloadPrepared",
    "RemoveSetup",
    "ReplaySource",
    "SampleResult",
    "SetContext",
    "StopWorker",
    "StrongFrameFound",
    "SupervisorMessage",
    "Task",
    "TaskAction",
    "TaskDone",
    "TrialsCompleted",
    "UnbindLayouts",
    "WorkerCrashed",
    "WorkerFailed",
    "WorkerMessage",
    "WorkerReady",
    "WorkerReport",
]

FRAME_INDICES_PER_WORKER = 10**10  # a live worker numbers its frames from its serial times this

TaskAction = Literal["observe", "survey", "self_test", "classify", "store_unclassified"]
SAMPLE_ACTIONS = ("observe", "survey", "self_test")  # which give a `SampleResult`, and no row


class Layout(NamedTuple):
    """The frames of one series that have one shape and pixel type."""

    series: str
    shape: tuple[int, int]
    dtype: str


class Arrival(NamedTuple):
    """A frame that a live worker has received."""

    frame_index: int
    series: str
    event: str


class _Message(Struct, tag=True):
    pass


# From the supervisor


class LoadModel(_Message):
    """The first message. It precedes the job, so that the slow imports begin at once."""

    model: ModelSettings
    worker_index: int
    requires_model: bool  # False for a replacement, which stores frames unclassified without one


class LiveSource(_Message):
    urls: tuple[str, ...]
    relay_directory: Path | None = None  # if set, the relay reads `urls` for the workers
    indexer_url: str | None = None  # where kept frames are submitted for a live indexer


class ReplaySource(_Message):
    inputs: tuple[Path, ...]
    input_hash: str  # of which frame has which index, to detect an input that changes


class Job(_Message):
    source: LiveSource | ReplaySource
    output_directory: Path
    worker_serial: int  # unique in the output directory
    worker_count: int
    config: Config
    settings_version: int

    @property
    def is_live(self) -> bool:
        return isinstance(self.source, LiveSource)


class SetContext(_Message):
    """The context for the frames of a live setup, or for the replay tasks that follow."""

    setup_id: int  # in a replay, the number of the segment
    context: Context
    list_name: str  # the stem of the .lst and .geom pair that lists its frames
    is_warming_up: bool = False
    is_learning: bool = False  # as in `CalibrationUpdate`
    restart_count: int = 0  # likewise
    trial_round: TrialRound | None = None  # for a replay's "self_test" tasks
    indexing: IndexingContext | None = None


class RemoveSetup(_Message):
    setup_id: int


class BindLayout(_Message):
    """The answer to a `BindingRequest`."""

    layout: Layout
    setup_id: int
    has_start_message: bool
    has_ended: bool


class UnbindLayouts(_Message):
    """Request the bindings of `series` again, or with None those of every series."""

    series: str | None = None


class Task(_Message):
    action: TaskAction
    indices: list[int]


class PrepareReload(_Message):
    config: Config
    settings_version: int
    model_hash: str


class CommitReload(_Message):
    is_accepted: bool


class StopWorker(_Message):
    skip_classification: bool = False  # store the queued frames unclassified


# From a worker


class WorkerReady(_Message):
    device: str
    batch_size: int


class WorkerReport(_Message):
    """The events since the previous report. It is also the heartbeat."""

    arrivals: list[Arrival] = []
    trains: list[Train] = []
    rows: list[Row] = []
    finished_files: list[CompletedFile] = []
    faults: dict[Fault, tuple[int, str]] = {}  # the count, and the latest description
    stage_times: list[tuple[str, float, int]] = []  # stage, seconds, frame count
    plot_updates: list[PlotUpdate] = []
    pixel_bytes_stored: int = 0
    queue_bytes: int = 0
    peak_memory_bytes: int = 0
    busy_s: float = 0.0  # spent on the current batch


class FrameObserved(_Message):
    key: int  # the frame's index in a replay; live, the setup's id
    observation: Observation


class FrameSurveyed(_Message):
    key: int  # the frame's index in a replay
    survey: FrameSurvey
    refinement_input: FrameCandidates | None = None  # with a cell, if it has enough peaks


class StrongFrameFound(_Message):
    """A live frame on which the geometry can be refined."""

    setup_id: int
    frame: FrameCandidates


class TrialsCompleted(_Message):
    key: int  # the frame's index in a replay; live, the setup's id
    context_version: int
    trials: list[Trial]


class TaskDone(_Message):
    """Every frame of the worker's oldest task has been reported."""


class BindingRequest(_Message):
    """Asks which setup the frames of `layout` belong to."""

    layout: Layout
    field_names: tuple[str, ...]
    channel_names: tuple[str, ...]


class ReloadPrepared(_Message):
    settings_version: int
    error: str = ""


class ProtocolDetected(_Message):
    """A message failed to decode, but the protocol `name` decodes it."""

    name: str


class WorkerFailed(_Message):
    """An expected error that ends the run, such as a full disk."""

    message: str
    exit_code: int

    @classmethod
    def from_error(cls, error: HitfinderError) -> Self:
        return cls(str(error), error.exit_code)

    def to_error(self) -> HitfinderError:
        return create_error(self.message, self.exit_code)


class WorkerCrashed(_Message):
    """The worker is about to exit because of an unexpected exception."""

    exception: str


SampleResult = FrameObserved | FrameSurveyed | TrialsCompleted
SupervisorMessage = (LoadModel | Job | SetContext | StopWorker | Task) | (
    RemoveSetup | BindLayout | UnbindLayouts | SeriesEnded | PrepareReload | CommitReload
)
WorkerMessage = (
    (WorkerReady | WorkerReport | SampleResult | WorkerFailed | WorkerCrashed)
    | (TaskDone | BindingRequest | SeriesStarted | SeriesEnded | ReloadPrepared | ProtocolDetected)
    | StrongFrameFound
)
