"""The subset of the settings that is saved in an output directory for reprocessing."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from hitfinder.config import Config

__all__ = ["format_reprocessing_config", "get_processing_settings"]

Tables = dict[str, dict[str, Any]]

_DEPLOYMENT_SECTIONS = ("workers", "live", "monitor")
_HEADER = "# The latest run's settings, for `hitfinder replay unjudged.lst`. Runs rewrite it.\n\n"


def get_processing_settings(config: Config) -> Tables:
    """Return the tables of `config`, without `model.device` and the deployment sections."""
    return _select_processing_settings(json.loads(config.to_json()))


def format_reprocessing_config(tables: Mapping[str, Any], directory: Path) -> bytes:
    """Return a TOML file for `directory` from `tables`, the JSON form of a Config.

    [input] is omitted: it describes the original source, not the stored CXI files. Paths within
    `directory` become relative, so that it can be moved.
    """
    selected = _select_processing_settings(tables)
    selected.pop("input", None)
    if group_by := tables.get("monitor", {}).get("group_by"):
        selected["monitor"] = {"group_by": group_by}
    document = {
        section: {
            key: _make_relative(value, directory)
            for key, value in table.items()
            if value is not None
        }
        for section, table in selected.items()
    }
    return (_HEADER + tomli_w.dumps(document)).encode()


def _select_processing_settings(tables: Mapping[str, Any]) -> Tables:
    """Return `tables` without the deployment sections and the `device` key."""
    return {
        section: {key: value for key, value in table.items() if key != "device"}
        for section, table in tables.items()
        if section not in _DEPLOYMENT_SECTIONS
    }


def _make_relative(value: object, directory: Path) -> object:
    """Return `value` relative to `directory` if it is a path within it, or else unchanged."""
    if isinstance(value, str) and Path(value).is_relative_to(directory):
        return f"./{Path(value).relative_to(directory)}"
    return value
