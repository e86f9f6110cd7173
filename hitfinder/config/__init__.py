"""The typed, validated configuration. Flags override the TOML file, which overrides defaults."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from hitfinder.config.detector import DetectorSettings, InputSettings
from hitfinder.config.model import ModelSettings
from hitfinder.config.run import (
    IndexingSettings,
    LiveSettings,
    MonitorSettings,
    OutputSettings,
    WorkerSettings,
)
from hitfinder.errors import InputError

__all__ = ["Config", "load_config"]


class Config(Struct, frozen=True, forbid_unknown_fields=True):
    """All settings. Each field is one table of the TOML file."""

    input: InputSettings = field(default_factory=InputSettings)
    detector: DetectorSettings = field(default_factory=DetectorSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    output: OutputSettings = field(default_factory=OutputSettings)
    workers: WorkerSettings = field(default_factory=WorkerSettings)
    live: LiveSettings = field(default_factory=LiveSettings)
    monitor: MonitorSettings = field(default_factory=MonitorSettings)
    indexing: IndexingSettings = field(default_factory=IndexingSettings)

    def to_json(self) -> str:
        """Return every setting as JSON, defaults included."""
        return msgspec.json.encode(self, enc_hook=str).decode()


_SECTION_KEYS = {
    section.name: section.type.__struct_fields__ for section in msgspec.structs.fields(Config)
}


def load_config(path: Path | None = None, flags: Mapping[str, object] | None = None) -> Config:
    """Return the settings of the TOML file at `path`, if any, overridden by `flags`.

    The keys of `flags` are `section.key`, and a value of None is ignored. All returned paths are
    absolute: those in the file are resolved against its directory, and those in `flags` against the
    working directory. Raises InputError for an unreadable file or an invalid setting.
    """
    tables = _read_toml(path) if path else {}
    for name, value in (flags or {}).items():
        if value is not None:
            section, key = name.split(".")
            tables.setdefault(section, {})[key] = (
                str(value.absolute()) if isinstance(value, Path) else value
            )
            if key == "name":
                _resolve_name_path(tables[section], Path.cwd())
    base_directory = path.absolute().parent if path else Path.cwd()
    try:
        return msgspec.convert(
            tables, Config, dec_hook=lambda _, text: base_directory / Path(text).expanduser()
        )
    except msgspec.ValidationError as error:
        origin = f" (from {path} and the flags)" if path else ""
        cause = str(error).replace(" - at `$.", " for `")
        raise InputError(f"a setting is not valid{origin}: {cause}") from None


def _read_toml(path: Path) -> dict[str, Any]:
    """Return the tables of the TOML file at `path`. Raises InputError for an unknown key."""
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check --config") from None
    except (UnicodeDecodeError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from None
    for section, table in tables.items():
        if section not in _SECTION_KEYS or not isinstance(table, dict):
            raise InputError(
                f"{path} has an invalid top-level entry `{section}`; {_suggest_key(section)}"
            )
        for key in table:
            if key not in _SECTION_KEYS[section]:
                hint = _suggest_key(key, section)
                raise InputError(f"{path} has an unknown key `{key}` under [{section}]; {hint}")
        _resolve_name_path(table, path.absolute().parent)
    return tables


def _resolve_name_path(table: dict[str, Any], base_directory: Path) -> None:
    """If `table["name"]` is the path of a model or profile, resolve it against `base_directory`."""
    name = table.get("name")
    if isinstance(name, str) and (Path(name).suffix[1:].isalpha() or "/" in name):
        table["name"] = str(base_directory / Path(name).expanduser())


def _suggest_key(unknown_name: str, section: str | None = None) -> str:
    """Return a hint with the valid name closest to `unknown_name`, or with all valid names.

    `section` is the table that contains `unknown_name`, or None at the top level.
    """
    # Later entries override earlier ones, so a key of several sections is suggested in `section`.
    suggestions = {
        key: f"`{key}` under [{name}]" for name, keys in _SECTION_KEYS.items() for key in keys
    }
    if section:
        suggestions |= {key: f"`{key}`" for key in _SECTION_KEYS[section]}
    else:
        suggestions |= {name: f"the section [{name}]" for name in _SECTION_KEYS}
    if matches := difflib.get_close_matches(unknown_name, suggestions, 1):
        return f"did you mean {suggestions[matches[0]]}?"
    return f"the choices are {', '.join(_SECTION_KEYS[section] if section else _SECTION_KEYS)}"
