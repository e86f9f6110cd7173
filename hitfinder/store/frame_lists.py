"""The CrystFEL frame lists of an output directory: hits.lst, misses.lst and unjudged.lst.

Each detector layout has a hit list and a miss list that share a geometry file: hits-2.lst and
misses-2.lst both go with hits-2.geom. A list's name is its file name without the suffix.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from hitfinder.frame import Verdict
from hitfinder.store.file_io import write_atomic
from hitfinder.store.rows import LoggedRow
from hitfinder.store.run_state import RunState

__all__ = [
    "UNCLASSIFIED_LIST",
    "create_miss_lists",
    "format_list_line",
    "get_list_names",
    "get_miss_list_name",
    "parse_list_path",
]

UNCLASSIFIED_LIST = "unjudged"


def get_miss_list_name(hit_list_name: str) -> str:
    """Return the miss list of the same layout as `hit_list_name`: "misses-2" for "hits-2"."""
    return "misses" + hit_list_name.removeprefix("hits")


def get_list_names(state: RunState) -> list[str]:
    """Return the names of all lists in the output directory that has this `state`."""
    hit_list_names = _get_hit_list_names(state)
    return [*hit_list_names, *map(get_miss_list_name, hit_list_names), UNCLASSIFIED_LIST]


def format_list_line(cxi_path: Path, slot: int) -> str:
    """Return the list line for the frame at `slot` of the file `cxi_path`."""
    return f"{cxi_path} //{slot}\n"


def parse_list_path(line: bytes) -> Path:
    """Return the file path in a `line` of a list."""
    return Path(os.fsdecode(line.rpartition(b" //")[0]))


def create_miss_lists(directory: Path, state: RunState, rows: Iterable[LoggedRow]) -> None:
    """Write the miss lists of `directory` from the `rows` of its log, for the published files.

    If `state` has several layouts, a file's layout is that of the hit list that names the file.
    The misses of a file that none names are omitted, because their geometry is unknown.
    """
    hit_list_names = _get_hit_list_names(state)
    list_name_by_file: dict[str, str] = {}
    for list_name in hit_list_names:
        if (list_path := directory / f"{list_name}.lst").exists():
            with list_path.open("rb") as file:
                list_name_by_file.update((parse_list_path(line).name, list_name) for line in file)
    default_name = "hits" if len(hit_list_names) == 1 else None
    published_names = {path.name for path in directory.glob("frames_*.cxi")}
    lines_by_list: dict[str, list[str]] = {list_name: [] for list_name in hit_list_names}
    for row in rows:
        is_stored_miss = row.verdict == Verdict.MISS and row.file_name in published_names
        if is_stored_miss and (name := list_name_by_file.get(row.file_name, default_name)):
            lines_by_list[name].append(format_list_line(directory / row.file_name, row.slot))
    # misses.lst is written last: its existence shows that all of the lists are complete.
    for list_name, lines in reversed(lines_by_list.items()):
        list_path = directory / f"{get_miss_list_name(list_name)}.lst"
        write_atomic(list_path, os.fsencode("".join(lines)))


def _get_hit_list_names(state: RunState) -> list[str]:
    return list(state.listings.values()) or ["hits"]
