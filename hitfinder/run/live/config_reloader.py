"""Reloading a live run's settings, masks and model, by a two-phase commit across the workers."""

from collections.abc import Callable, Iterator

from hitfinder.classify import compute_model_hash
from hitfinder.config import Config
from hitfinder.config.detector import DetectorSettings
from hitfinder.detector import validate_detector_files
from hitfinder.errors import InputError
from hitfinder.monitor.counters import Fault, RunCounters
from hitfinder.monitor.logs import log
from hitfinder.run.controls import RunControls
from hitfinder.run.messages import CommitReload, PrepareReload, ReloadPrepared, UnbindLayouts
from hitfinder.run.worker_handle import WorkerHandle
from hitfinder.run.worker_pool import WorkerPool
from hitfinder.store.output_directory import OutputDirectory

__all__ = ["ConfigReloader"]

_RESTART_ONLY_SETTINGS = {
    "input": None,  # the whole section
    "monitor": None,
    "indexing": None,
    "workers": ("count",),
    "live": ("forward", "indexer", "link", "peers", "message_mb"),
    "output": ("rejected_mb",),
}


class ConfigReloader:
    """`validate_settings` raises InputError for detector settings that do not fit the stream."""

    def __init__(
        self,
        config: Config,
        controls: RunControls,
        pool: WorkerPool,
        directory: OutputDirectory,
        counters: RunCounters,
        validate_settings: Callable[[DetectorSettings], None],
    ) -> None:
        self.pending: PrepareReload | None = None  # which every new worker must be sent too
        self._config = config
        self._controls = controls
        self._pool = pool
        self._directory = directory
        self._counters = counters
        self._validate_settings = validate_settings
        self._prepared_workers: set[WorkerHandle] = set()

    def handle_reply(self, worker: WorkerHandle, reply: ReloadPrepared) -> None:
        """Note that `worker` is ready to commit, or abort the reload if `reply` has an error."""
        if self.pending and reply.settings_version == self.pending.settings_version:
            self._prepared_workers.add(worker)
            if reply.error:
                self._abort_reload(reply.error)

    def advance_reload(self, apply_reload: Callable[[PrepareReload], None]) -> None:
        """Start a requested reload, or commit a prepared one.

        `apply_reload` runs before the workers commit, so no new model vetoes before its self-test.
        """
        controls = self._controls
        if self.pending:
            if self._prepared_workers.issuperset(self._pool.workers.values()):
                apply_reload(self.pending)
                self._commit_reload(self.pending)
        elif controls.is_reload_requested and not controls.stop_count:
            controls.is_reload_requested = False
            try:
                self._prepare_reload(
                    controls.read_config() if controls.read_config else self._config
                )
            except InputError as error:
                self._abort_reload(str(error))

    def _prepare_reload(self, config: Config) -> None:
        """Validate `config`, give it a settings version, and ask the workers to prepare it.

        Raises InputError if it is invalid, or changes a setting that needs a restart.
        """
        if names := list(_find_restart_only_changes(self._config, config)):
            raise InputError(f"{', '.join(names)} can change only with a restart")
        validate_detector_files(config.detector)
        self._validate_settings(config.detector)
        weights_hash = compute_model_hash(config.model)
        self.pending = PrepareReload(
            config, self._directory.increment_counter("settings"), weights_hash
        )
        self._prepared_workers = set()
        self._pool.broadcast_message(self.pending)

    def _commit_reload(self, reload: PrepareReload) -> None:
        """Have the workers adopt `reload`, and request their layouts' bindings again."""
        self.pending, self._config = None, reload.config
        self._pool.broadcast_message(CommitReload(is_accepted=True))
        self._pool.broadcast_message(UnbindLayouts())
        log.info("reloaded: the settings are now version %d", reload.settings_version)

    def _abort_reload(self, reason: str) -> None:
        """Have the workers discard the pending reload, and log a fault with `reason`."""
        self.pending = None
        self._pool.broadcast_message(CommitReload(is_accepted=False))
        self._counters.faults[Fault.RELOAD] += 1
        log.error("reload refused, so the old settings stay: %s", reason)


def _find_restart_only_changes(old_config: Config, new_config: Config) -> Iterator[str]:
    """Yield the name of each setting that differs and cannot be reloaded."""
    for section, keys in _RESTART_ONLY_SETTINGS.items():
        old_settings, new_settings = getattr(old_config, section), getattr(new_config, section)
        for key in keys or old_settings.__struct_fields__:
            if getattr(old_settings, key) != getattr(new_settings, key):
                yield f"{section}.{key}"
