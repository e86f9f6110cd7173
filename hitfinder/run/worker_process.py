"""The entry point of a worker process: `python -m hitfinder.run.worker_process DESCRIPTOR`."""

import gc
import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import NoReturn

from hitfinder.errors import HitfinderError, format_exception
from hitfinder.pipeline.frame_processor import FrameProcessor
from hitfinder.run.messages import LiveSource, SupervisorMessage, WorkerCrashed, WorkerFailed
from hitfinder.run.report_buffer import ReportBuffer
from hitfinder.run.watchdog import Watchdog
from hitfinder.store.output_directory import acquire_writer_lock
from hitfinder.transport.channel import MessageChannel
from hitfinder.transport.process import exit_with_parent

__all__ = ["main"]

_LIVE_REPORT_INTERVAL_S, _REPLAY_REPORT_INTERVAL_S = 0.02, 0.2


def main(descriptor: int) -> NoReturn:
    """Run the job that arrives on the socket `descriptor`, and exit the process."""
    exit_with_parent()
    channel, watchdog = MessageChannel(descriptor, SupervisorMessage), Watchdog()
    reports = ReportBuffer(channel.send, watchdog)

    def exit_on_error(error: BaseException) -> NoReturn:
        """End the process when any thread fails. The journals make its files recoverable."""
        if isinstance(error, HitfinderError):
            with suppress(OSError):
                reports.send(WorkerFailed.from_error(error))
        elif not isinstance(error, ConnectionError | SystemExit):
            traceback.print_exception(error)
            with suppress(OSError):
                channel.send(WorkerCrashed(format_exception(error)))
        os._exit(1)

    threading.excepthook = lambda hook: exit_on_error(hook.exc_value or SystemExit())
    try:
        _run_job(channel, reports, watchdog)
        reports.flush()
    except BaseException as error:  # noqa: BLE001
        exit_on_error(error)
    os._exit(0)  # a normal exit spends half a second unloading torch


def _run_job(channel: MessageChannel, reports: ReportBuffer, watchdog: Watchdog) -> None:
    """Load the model that `channel` names, then run the live or replay job that follows it."""
    if not (request := channel.receive_message()):
        return
    gc.disable()  # the imports create a million objects and no garbage
    processor = FrameProcessor(
        request.model, request.worker_index, reports, requires_model=request.requires_model
    )
    watchdog.pause_during_jit()
    gc.freeze()
    gc.enable()
    if not (job := channel.receive_message()):
        return

    def flush_periodically() -> None:
        while True:
            time.sleep(_LIVE_REPORT_INTERVAL_S if job.is_live else _REPLAY_REPORT_INTERVAL_S)
            reports.flush()

    with acquire_writer_lock(job.output_directory):
        threading.Thread(target=flush_periodically, name="reports", daemon=True).start()
        if isinstance(job.source, LiveSource):
            from hitfinder.run.live.worker import LiveWorker

            LiveWorker(job, job.source, processor, reports, watchdog).run(channel)
        else:
            from hitfinder.run.replay.worker import ReplayWorker

            ReplayWorker(job, job.source, processor, reports, watchdog).run(channel)


if __name__ == "__main__":
    main(int(sys.argv[1]))
