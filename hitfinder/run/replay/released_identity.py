"""Recognition of replays started by hitfinder 0.1.0, whose saved state holds one combined hash.

That hash covers the MsgPack encoding of the setups and the settings, field names included. The
keys in this module reproduce that encoding: they are a stored format, and must not change.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hitfinder.config import Config
from hitfinder.detector.setup import Correction, Panel, Setup
from hitfinder.run.replay.plan import ReplayPlan
from hitfinder.serialization import compute_digest
from hitfinder.store.output_directory import OutputDirectory
from hitfinder.store.provenance import read_latest_provenance
from hitfinder.store.run_state import ReplayIdentity

__all__ = ["compute_released_hash", "find_released_identity"]

_VERSION = "0.1.0"
_DEFAULT_MODEL_HASH = "d2363e2bb6a302ba97ae9c4acb63be96554578a042e8de1086b071f9a80dff6a"
_SETTING_KEYS = {
    "input": (
        *("dataset", "protocol", "socket", "bind", "axes", "shape", "sources", "channel"),
        "fields",
    ),
    "model": ("name", "device", "blank_share", "rings_a", "ring_width_px"),
    "output": ("keep_all", "miss_share"),
    "detector": (  # hashed through the setups
        *("name", "geometry", "mask", "mask_good", "gain", "offset", "saturation", "raw"),
        *("dark", "gain_map", "stage_gains"),
    ),
}


def find_released_identity(
    directory: OutputDirectory, plan: ReplayPlan, current: ReplayIdentity
) -> ReplayIdentity | None:
    """Return the identity of the replay in `directory` if at most its model differs from `current`.

    The hash is recomputed for `plan` with each model that the replay may have used.
    """
    model_names = {current.model_hash: current.model_name, _DEFAULT_MODEL_HASH: "default"}
    if provenance := read_latest_provenance(directory.path):
        model_settings = json.loads(provenance.settings).get("model", {})
        model_names[provenance.model_hash] = model_settings.get("name", "unnamed")
    layouts = list(dict.fromkeys((segment.setup, segment.geometry) for segment in plan.segments))
    known_names = {f"{section}.{key}" for section, keys in _SETTING_KEYS.items() for key in keys}
    settings = {name: value for name, value in current.settings.items() if name in known_names}
    for candidate in (layouts, _substitute_stored_geometries(layouts, directory)):
        for model_hash, model_name in model_names.items():
            arguments = plan.order_hash, plan.file_stamps, candidate, plan.config, model_hash
            if compute_released_hash(*arguments) == directory.state.job:
                return replace(
                    current,
                    model_hash=model_hash,
                    model_name=model_name,
                    version=_VERSION,
                    settings=settings,
                )
    return None


def compute_released_hash(
    order: str,
    file_stamps: Sequence[tuple[int, int]],
    layouts: Sequence[tuple[Setup, str | None]],
    config: Config,
    model_hash: str,
) -> str:
    """Return `RunState.job` as 0.1.0 wrote it. `layouts` pairs setups with geometry texts."""
    tables = json.loads(config.to_json())
    input_table, model_table, output_table = (
        {key: tables[section][key] for key in _SETTING_KEYS[section]}
        for section in ("input", "model", "output")
    )
    model_table |= {"name": model_hash, "device": "auto"}
    layout_hashes = [compute_digest(_encode_setup(setup), geometry) for setup, geometry in layouts]
    retention = list(output_table.values())
    return compute_digest(order, file_stamps, layout_hashes, input_table, model_table, retention)


def _substitute_stored_geometries(
    layouts: Sequence[tuple[Setup, str | None]], directory: OutputDirectory
) -> list[tuple[Setup, str | None]]:
    """Use the directory's .geom files, since releases write different text for one setup."""
    substituted = list(layouts)
    list_names = directory.state.listings.values()
    for index, (list_name, (setup, _)) in enumerate(zip(list_names, layouts, strict=False)):
        with suppress(OSError, UnicodeDecodeError):
            substituted[index] = setup, Path(directory.path, f"{list_name}.geom").read_text("utf-8")
    return substituted


def _encode_setup(setup: Setup) -> dict[str, Any]:
    return {
        "shape": setup.shape,
        "dtype": setup.dtype,
        "panels": [_encode_panel(panel) for panel in setup.panels],
        "beam_known": setup.beam_known,
        "mask": setup.mask,
        "valid_range": setup.valid_range,
        "flag_values": setup.flag_values,
        "gain": setup.gain,
        "offset": setup.offset,
        "saturation": setup.saturation,
        "pixel_m": setup.pixel_m,
        "distance_m": setup.distance_m,
        "wavelength_a": setup.wavelength_a,
        "unjudgeable": setup.unjudgeable,
        "detector": setup.detector,
        "correction": setup.correction and _encode_correction(setup.correction),
    }


def _encode_panel(panel: Panel) -> dict[str, Any]:
    return {
        "name": panel.name,
        "rows": panel.rows,
        "columns": panel.columns,
        "corner": panel.corner,
        "fs": panel.fs,
        "ss": panel.ss,
    }


def _encode_correction(correction: Correction) -> dict[str, Any]:
    mode = correction.common_mode
    return {
        "scheme": correction.scheme,
        "dark": correction.dark,
        "gain_map": correction.gain_map,
        "gains": correction.gains,
        "common_mode": mode and {"block": mode.block, "limit_adu": mode.limit_adu},
        "digest": correction.digest,
        "in_kev": correction.in_kev,
    }
