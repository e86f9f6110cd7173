"""The option types, settings overrides and console output that the commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from hitfinder.errors import InputError

if TYPE_CHECKING:
    from hitfinder.config import Config
    from hitfinder.run.controls import RunControls
    from hitfinder.run.summary import Summary

__all__ = [
    "Axes",
    "BlankShare",
    "Cell",
    "ConfigFile",
    "Dark",
    "Dataset",
    "Detector",
    "Device",
    "Field",
    "GainMap",
    "Geometry",
    "GroupBy",
    "Http",
    "KeepAll",
    "LogFormat",
    "Mask",
    "MaskGood",
    "Model",
    "Output",
    "Protocol",
    "Workers",
    "attach_console",
    "build_overrides",
    "print_summary",
]

Output = Annotated[Path, Option("--output", "-o", metavar="DIR", help="The output directory.")]
Protocol = Annotated[
    str | None, Option(help="dectris-v2 (default), dectris-v1, karabo, sls, lclstreamer.")
]
Dataset = Annotated[str | None, Option(help="The frames' path in an HDF5 file.")]
ConfigFile = Annotated[Path | None, Option(help="A TOML file. Flags override it.")]
Detector = Annotated[str | None, Option(help="A detector profile. Default: detected.")]
Cell = Annotated[
    Path | None, Option(metavar="FILE", help="Index with this CrystFEL cell file or PDB file.")
]
Geometry = Annotated[Path | None, Option(help="A CrystFEL geometry file.")]
Mask = Annotated[Path | None, Option(help="A file of bad pixels.")]
MaskGood = Annotated[
    int | None, Option(help="The mask's value for a good pixel. Default: inferred.")
]
Dark = Annotated[Path | None, Option(help="Pedestals for raw frames, from `hitfinder dark`.")]
GainMap = Annotated[Path | None, Option(help="Gains for raw frames. Default: nominal ones.")]
Axes = Annotated[
    str | None, Option(help="What each axis of the frames' array means, e.g. module,fs,ss,frame.")
]
Field = Annotated[
    list[str] | None,
    Option(metavar="NAME=PATH", help="Keep a per-frame value, by its path or key. Repeatable."),
]
GroupBy = Annotated[
    str | None, Option(metavar="NAME", help="Give hit rates for each value of this field.")
]
Model = Annotated[str | None, Option(help="A shipped model's name, or a weights file.")]
Device = Annotated[str | None, Option(help="auto (the GPU where there is one), cpu or cuda.")]
BlankShare = Annotated[
    float | None, Option(help="The share of blanks that may be kept. Higher is more cautious.")
]
Workers = Annotated[int | None, Option(help="Worker processes. Default: by core count.")]
KeepAll = Annotated[bool, Option("--keep-all", help="Classify every frame and veto none.")]
Http = Annotated[
    str | None,
    Option(
        metavar="HOST:PORT",
        help="Serve the live page and /metrics here. A bare port is on loopback.",
    ),
]
LogFormat = Annotated[str | None, Option(help="text or json.")]

_SETTING_BY_FLAG = {
    "dataset": "input.dataset",
    "protocol": "input.protocol",
    "socket": "input.socket",
    "bind": "input.bind",
    "axes": "input.axes",
    "field": "input.fields",
    "dark": "detector.dark",
    "gain_map": "detector.gain_map",
    "detector": "detector.name",
    "geometry": "detector.geometry",
    "cell": "indexing.cell",
    "mask": "detector.mask",
    "mask_good": "detector.mask_good",
    "model": "model.name",
    "device": "model.device",
    "blank_share": "model.blank_share",
    "keep_all": "output.keep_all",
    "workers": "workers.count",
    "forward": "live.forward",
    "indexer": "live.indexer",
    "link": "live.link",
    "peer": "live.peers",
    "http": "monitor.http",
    "group_by": "monitor.group_by",
    "log_format": "monitor.log_format",
}


def build_overrides(**flags: Any) -> dict[str, object]:
    """Return the values of a command's `flags` keyed by `section.key`, for `load_config`.

    Switches that are off are omitted, so that they do not override the configuration file. Raises
    InputError for a --field without a name.
    """
    values = {name: value for name, value in flags.items() if value is not False}
    if axes := values.get("axes"):
        values["axes"] = [axis.strip() for axis in axes.split(",")]
    if fields := values.get("field"):
        if unnamed := [field for field in fields if "=" not in field]:
            raise InputError(
                f"--field {unnamed[0]} has no name; give NAME=PATH, as in delay=/delay"
            )
        values["field"] = dict(field.split("=", 1) for field in fields)
    return {_SETTING_BY_FLAG[name]: value for name, value in values.items()}


@contextmanager
def attach_console(
    config: "Config", *, allow_reload: bool = False, interval_s: float = 10
) -> Iterator["RunControls"]:
    """Set up logging, progress display and signal handlers; yield the controls for one run.

    `config` selects the log format. Without a terminal, progress is logged every `interval_s`. If
    `allow_reload`, SIGHUP requests a reload.
    """
    from hitfinder.monitor.logs import log_to_stderr
    from hitfinder.monitor.terminal import show_progress
    from hitfinder.run.controls import RunControls

    controls = RunControls()
    controls.install_signal_handlers(allow_reload=allow_reload)
    log_to_stderr(config.monitor.log_format)
    with show_progress(
        log_only=config.monitor.log_format == "json", interval_s=interval_s
    ) as controls.on_progress:
        yield controls


def print_summary(summary: "Summary", log_format: str = "text") -> None:
    """Print `summary` to standard output, or log its lines if `log_format` is "json"."""
    from hitfinder.monitor.logs import escape_unprintable, log

    for line in summary.format_lines():
        if log_format == "json":
            log.info("%s", line)
        else:
            print(escape_unprintable(line))
