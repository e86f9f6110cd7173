"""Finishing the output directory of a run that was killed."""

import json
from contextlib import suppress
from pathlib import Path

import msgspec

from hitfinder.monitor.logs import log
from hitfinder.run.report import load_plots, relocate_summary, write_report
from hitfinder.run.summary import Summary, build_summary, save_reprocessing_config
from hitfinder.store import recovery
from hitfinder.store.output_directory import OutputDirectory
from hitfinder.store.paths import REPROCESSING_CONFIG
from hitfinder.store.provenance import read_latest_provenance

__all__ = ["claim_and_recover", "recover_directory"]


def claim_and_recover(directory: OutputDirectory, job_kind: str) -> None:
    """Claim `directory` for a run of `job_kind`, and finish the files that are still open in it."""
    directory.claim_for_job(job_kind)
    if file_count := recovery.recover_files(directory):
        log.info("finished %d file(s) that an earlier run left open", file_count)


def recover_directory(path: Path) -> tuple[int, Summary]:
    """Finish the open files in `path`; return their number and the updated summary."""
    with OutputDirectory(path, create=False) as directory:
        provenance = read_latest_provenance(directory.path)
        file_count = recovery.recover_files(directory)
        if provenance and not (directory.path / REPROCESSING_CONFIG).exists():
            save_reprocessing_config(directory.path, provenance.settings)
        plots = load_plots(directory.path)
        summary, saved = build_summary(directory, is_complete=False), None
        with suppress(FileNotFoundError, msgspec.DecodeError):
            saved_json = (directory.path / "summary.json").read_bytes()
            saved = msgspec.json.decode(saved_json, type=Summary)
        counts = summary.received, summary.frames
        if saved and not file_count and (saved.received, saved.frames) == counts:
            summary = relocate_summary(saved, directory.path, directory.state)
        else:
            summary.group_by, summary.groups = plots.group_by, plots.groups
            if provenance:
                summary.model_hash = provenance.model_hash
                summary.settings = json.loads(provenance.settings)
        if summary != saved:
            directory.sync_files()
            summary.save_json()
            write_report(summary, plots)
        return file_count, summary
