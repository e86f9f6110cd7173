"""Warnings about per-frame fields that the settings name but the frames do not have."""

from collections.abc import Sequence

from hitfinder.config import Config
from hitfinder.config.run import MonitorSettings
from hitfinder.frame import Verdict
from hitfinder.monitor.logs import WarningThrottle
from hitfinder.monitor.plot_update import format_group_label
from hitfinder.store.rows import Row

__all__ = ["FieldCheck"]


class FieldCheck:
    """Warns through `warning_log` about each field of `config` until a frame has it."""

    def __init__(self, config: Config, warning_log: WarningThrottle) -> None:
        self._field_paths = config.input.fields
        self._warning_log = warning_log
        self._unseen_names = set(config.input.fields)
        if config.monitor.group_by != MonitorSettings().group_by:
            self._unseen_names.add(config.monitor.group_by)

    def check_rows(self, rows: Sequence[Row]) -> None:
        """Warn about each field that neither `rows` nor any earlier row has a value for."""
        if not self._unseen_names or all(row.verdict == Verdict.CORRUPT for row in rows):
            return
        for name in sorted(self._unseen_names):
            if any(format_group_label(row.fields.get(name, "")) for row in rows):
                self._unseen_names.remove(name)
            elif path := self._field_paths.get(name):
                message = f"no frame so far has a value for --field {name}={path}; check its path"
                self._warning_log.log_warning(f"field_{name}", message, count=0)
            else:
                message = (
                    f"frames have no field {name} to group by; define it with --field {name}=PATH"
                )
                self._warning_log.log_warning("group", message, count=0)
