"""The check that a replay resumes only with the input, model and settings that started it."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hitfinder import __version__
from hitfinder.config import Config
from hitfinder.config.saved import get_processing_settings
from hitfinder.errors import InputError
from hitfinder.monitor.logs import log
from hitfinder.run.recover import claim_and_recover
from hitfinder.run.replay.plan import ReplayPlan
from hitfinder.run.replay.released_identity import find_released_identity
from hitfinder.serialization import compute_digest
from hitfinder.store.output_directory import LIVE_JOB, REPLAY_JOB, OutputDirectory
from hitfinder.store.recovery import find_unstored_frames
from hitfinder.store.run_state import ReplayIdentity

__all__ = ["build_identity", "check_resume", "prepare_resume"]

_RESTART_ADVICE = "choose another output directory"


def build_identity(plan: ReplayPlan, model_hash: str) -> ReplayIdentity:
    """Identify the replay of `plan` with `model_hash`. Files are identified by their hashes."""
    settings = _get_verdict_settings(plan.config)
    setups = list(dict.fromkeys(segment.setup for segment in plan.segments))
    # The setups also cover a mask file that the geometry names, and have hashed the constants.
    derived: dict[str, list[Any]] = {
        "detector.mask": [setup.mask for setup in setups if setup.mask is not None],
        "detector.dark": [setup.correction.digest for setup in setups if setup.correction],
        "detector.gain_map": [],  # part of the same digest
    }
    settings |= {
        name: compute_digest(*values) if values else None for name, values in derived.items()
    }
    for name, value in settings.items():
        is_path = isinstance(value, str) and not name.startswith("input.") and value[:1] == "/"
        if is_path and Path(value).is_file():
            settings[name] = _hash_file(Path(value))
    input_hash = compute_digest(plan.order_hash, plan.file_stamps, len(plan.absent_inputs))
    return ReplayIdentity(input_hash, model_hash, plan.config.model.name, __version__, settings)


def prepare_resume(plan: ReplayPlan, model_hash: str, directory: OutputDirectory) -> None:
    """Check, claim and recover `directory`, and remove the rows of frames that it has lost."""
    check_resume(plan, model_hash, directory)
    claim_and_recover(directory, REPLAY_JOB)
    if indices := find_unstored_frames(directory):
        log.warning("%d kept frame(s) are in no CXI file, and are read again", len(indices))
        directory.remove_rows(indices)


def check_resume(plan: ReplayPlan, model_hash: str, directory: OutputDirectory) -> None:
    """Record the replay of `plan` in `directory`; raise InputError if it holds a different one."""
    identity, state = build_identity(plan, model_hash), directory.state
    if directory.has_frames:
        if state.job == LIVE_JOB:
            return  # `claim_for_job` refuses it
        stored = state.replay or find_released_identity(directory, plan, identity)
        if stored is None:
            raise InputError(
                f"{directory.path} holds a run with other inputs or settings, or with another "
                "model; repeat the original command with the hitfinder release that started it, "
                f"or {_RESTART_ADVICE}"
            )
        _compare_identities(directory.path, stored, identity)
        identity = replace(identity, model_name=stored.model_name, version=stored.version)
    state.job, state.replay = REPLAY_JOB, identity


def _compare_identities(path: Path, stored: ReplayIdentity, current: ReplayIdentity) -> None:
    """Raise InputError, naming `path`, if `current` differs from the `stored` replay."""
    prefix = f"{path} holds a run with other inputs or settings"
    if stored.input_hash != current.input_hash:
        raise InputError(
            f"{prefix}: the input files differ in path, size, modification time or absent parts; "
            f"{_RESTART_ADVICE}"
        )
    if stored.model_hash != current.model_hash:
        raise InputError(
            f"{path} was started with a different model ({stored.model_name}, SHA-256 "
            f"{stored.model_hash[:12]}; this command's is {current.model_hash[:12]}); to finish "
            f"it, repeat the command with --model set to that model's weights file, or with "
            f"hitfinder {stored.version}, which started it; to use this model, {_RESTART_ADVICE}"
        )
    # A setting that did not exist when the replay started counts as having had its default.
    expected = _get_verdict_settings(Config()) | stored.settings
    if changes := _describe_changes(expected, current.settings):
        raise InputError(f"{prefix}: {changes}; restore the original values, or {_RESTART_ADVICE}")


def _describe_changes(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name} was {expected[name]!r:.40} and is {value!r:.40}"
        for name, value in actual.items()
        if value != expected[name]
    )


def _get_verdict_settings(config: Config) -> dict[str, Any]:
    """Return the settings that decide which frames are read and kept, by `section.key`."""
    settings = {
        f"{section}.{key}": value
        for section, table in get_processing_settings(config).items()
        for key, value in table.items()
        if section != "output" or key in ("keep_all", "miss_share")
    }
    del settings["model.name"]  # compared by the hash of the weights
    return settings


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
