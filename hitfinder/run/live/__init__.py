"""Classifying and storing frames from a stream."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from hitfinder.config import Config
from hitfinder.config.run import MB
from hitfinder.errors import InputError
from hitfinder.monitor.counters import RunCounters
from hitfinder.monitor.logs import log
from hitfinder.run.controls import RunControls
from hitfinder.run.launch import prespawn_workers
from hitfinder.transport.process import count_available_cores

if TYPE_CHECKING:
    from hitfinder.run.summary import Summary
    from hitfinder.store.output_directory import OutputDirectory

__all__ = ["run_live"]

_MAX_DEFAULT_WORKERS = 8


def run_live(
    urls: Sequence[str],
    output_directory: Path,
    config: Config | None = None,
    *,
    controls: RunControls | None = None,
) -> "Summary":
    """Process the stream at `urls` until `controls.request_stop()`; return the run's summary.

    Raises InputError for invalid settings.
    """
    start_time, config, controls = time.time(), config or Config(), controls or RunControls()
    if bool(config.live.link) != bool(config.live.peers):
        raise InputError(
            "--link and --peer go together: give this daemon's address and the others'"
        )
    spare_core_count = max(count_available_cores() - 1, 1)  # one is for the supervisor and I/O
    worker_count = config.workers.count or min(spare_core_count, _MAX_DEFAULT_WORKERS)
    with prespawn_workers(worker_count) as children, ExitStack() as stack:
        # Imported only now, so that these slow imports overlap with the workers' own.
        from hitfinder import sources
        from hitfinder.classify import compute_model_hash
        from hitfinder.detector import validate_detector_files
        from hitfinder.indexing import read_cell_file
        from hitfinder.run.live.supervisor import LiveSupervisor
        from hitfinder.run.recorder import open_recorder
        from hitfinder.run.worker_pool import WorkerPool
        from hitfinder.transport.indexer_feed import IndexerServer
        from hitfinder.transport.relay_handle import RelayHandle

        pool = stack.enter_context(WorkerPool(config, children))
        protocol = sources.create_protocol(config.input.protocol, config.input)
        validate_detector_files(config.detector)
        if config.indexing.cell:
            read_cell_file(config.indexing.cell)
        counters = RunCounters(model_hash=compute_model_hash(config.model), start_time=start_time)
        relay = indexer = None
        needs_single_receiver = protocol.distribution_mode == "receiver" and worker_count > 1
        if needs_single_receiver or config.live.forward or protocol.create_assembler(len(urls)):
            relay = stack.enter_context(closing(RelayHandle(urls, config)))
        if url := config.live.indexer:
            indexer = stack.enter_context(closing(IndexerServer(url, config.live.queue_mb * MB)))
        recorder = stack.enter_context(
            open_recorder(
                output_directory,
                config,
                counters,
                is_live=True,
                on_progress=controls.on_progress,
                prepare_directory=_prepare_directory,
                kill_workers=pool.kill_workers,
            )
        )
        recorder.worker_count = worker_count
        _log_stream_notices(urls, config, protocol.socket_type)
        LiveSupervisor(urls, config, controls, recorder, pool, relay, indexer).run()
        return recorder.finish_run(is_complete=True)


def _prepare_directory(directory: "OutputDirectory") -> None:
    from hitfinder.run.recover import claim_and_recover
    from hitfinder.store.output_directory import LIVE_JOB

    claim_and_recover(directory, LIVE_JOB)


def _log_stream_notices(urls: Sequence[str], config: Config, socket_type: str) -> None:
    """Log how this run affects the other consumers of `urls`, and whether it vetoes."""
    source = ", ".join(urls)
    if config.live.forward:
        log.info("every message from %s is passed on at %s", source, config.live.forward)
    elif socket_type != "sub" and not config.input.bind:
        log.info(
            "a %s consumer takes frames away from any other consumer of %s; "
            "if the facility's writer needs them too, use --forward",
            socket_type.upper(),
            source,
        )
    if config.output.keep_all:
        log.info("every frame is classified, and none is vetoed")
