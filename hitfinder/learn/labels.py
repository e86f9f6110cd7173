"""Matching the records of label files to the frames of a run."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from pathlib import Path, PurePath

import numpy as np

from hitfinder.codec import decode
from hitfinder.errors import CorruptError, InputError
from hitfinder.learn.label_files import UNKNOWN, LabelRecord, read_label_records
from hitfinder.monitor.logs import log
from hitfinder.sources import FileRun

__all__ = [
    "FrameMatcher",
    "compute_fingerprint",
    "find_labelled_files",
    "get_frame_origin",
    "get_run_ids",
    "read_labels",
]

_SIDECAR_SUFFIX = ".labels.csv"
_MAX_RENAME_CANDIDATES = 256  # input files; the search for a renamed file reads frames of each


def get_frame_origin(run: FileRun, index: int) -> tuple[Path, int]:
    """Return the file that holds frame `index` of `run`, and the frame's position in that file."""
    stack, row = run.locate_frame(index)
    return stack.get_file_position(row)


def compute_fingerprint(run: FileRun, index: int) -> str:
    """Return a hash of the uncorrected pixels of frame `index`, or "" if the frame is corrupt.

    The hash does not depend on the compression. Its prefix stops spreadsheets from parsing it as
    a number.
    """
    try:
        pixels = decode(run.read_frame(index).image)
    except CorruptError:
        return ""
    return f"px-{hashlib.sha256(pixels.tobytes()).hexdigest()[:16]}"


def find_labelled_files(label_paths: Sequence[Path]) -> list[Path]:
    """Return the data files that `label_paths` name. Raises InputError if one does not exist."""
    files = []
    for label_path in label_paths:
        for name in dict.fromkeys(record.file for record in read_label_records(label_path)):
            if not (path := _find_existing_file(name, label_path)):
                problem = f"names {name}, which does not exist" if name else "names no file"
                raise InputError(f"{label_path} {problem}; give the frames' files as arguments")
            files.append(path.resolve())
    return list(dict.fromkeys(files))


def read_labels(
    label_paths: Sequence[Path], run: FileRun, allow_moved: bool = True
) -> dict[int, str]:
    """Return a key of `classes.LABELS` for each labelled frame of `run`, by frame index.

    Later entries of `label_paths` override earlier ones. See `FrameMatcher` for `allow_moved`.
    """
    matcher = FrameMatcher(run, allow_moved)
    labels: dict[int, str] = {}
    for label_path in label_paths:
        records = read_label_records(label_path)
        indices = matcher.match_records(records, label_path)
        if unmatched := indices.count(None):
            log.warning(
                "%s: %d of %d labels are for other frames", label_path, unmatched, len(records)
            )
        for index, record in zip(indices, records, strict=True):
            if index is not None:
                labels[index] = record.label
    return {index: labels[index] for index in sorted(labels) if labels[index] != UNKNOWN}


class FrameMatcher:
    """Finds the frames of `run` that label records refer to.

    A record is matched by the best evidence that it has: a pixel fingerprint, the facility's ids,
    a file name with a position, or an index. With `allow_moved`, a record that has only the name
    of a file which no longer exists matches the input file of that name.
    """

    def __init__(self, run: FileRun, allow_moved: bool = True) -> None:
        self._run, self._allow_moved = run, allow_moved
        # For each file, the frame index by position and by CrystFEL event
        self._indices: defaultdict[Path, dict[int | str, int]] = defaultdict(dict)
        for index in range(len(run)):
            stack, row = run.locate_frame(index)
            path, position = stack.get_file_position(row)
            file_indices = self._indices[path]
            file_indices[position] = file_indices[f"//{position}"] = index
            if stack.tag:
                file_indices[f"{stack.tag}//{row}"] = index
                file_indices.setdefault(f"{stack.tag}//", index)
        self._paths_by_name = defaultdict(list)
        for path in self._indices:
            for name in {path.name, path.resolve().name}:
                self._paths_by_name[name].append(path)
        self._fingerprints: dict[int, str] = {}

    def match_records(self, records: Sequence[LabelRecord], label_path: Path) -> list[int | None]:
        """Return the frame index for each of `records`, or None where it is not in the run.

        `label_path` is the file that they were read from. Raises InputError if a file name is
        ambiguous or an index is beyond the run.
        """
        paths = self._match_file_names(records, label_path)
        candidates = self._list_fingerprint_candidates(records, label_path)
        sidecar_owner = self._find_sidecar_owner(records, label_path)

        def match_record(record: LabelRecord) -> int | None:
            if record.fingerprint:
                return self._match_fingerprint(record, candidates[record.file], label_path)
            if record.ids:
                return self._match_ids(record.ids, int(record.frame))
            if record.file or sidecar_owner:
                path = paths.get(record.file, sidecar_owner)
                key = 0 if record.frame == "//" else record.frame
                return self._indices[path].get(key) if path else None
            if int(record.frame) >= len(self._run):
                raise InputError(
                    f"{label_path} labels frame {record.frame}, and the input's last is "
                    f"{len(self._run) - 1}; give the input that was labelled"
                )
            return int(record.frame)

        return [match_record(record) for record in records]

    def _get_fingerprint(self, index: int) -> str:
        if index not in self._fingerprints:
            self._fingerprints[index] = compute_fingerprint(self._run, index)
        return self._fingerprints[index]

    def _list_fingerprint_candidates(
        self, records: Sequence[LabelRecord], label_path: Path
    ) -> dict[str, list[Path]]:
        """Return the input files to compare fingerprints with, best first, by recorded name."""
        records_by_name = defaultdict(list)
        for record in records:
            if record.fingerprint:
                records_by_name[record.file].append(record)
        all_paths = list(self._indices) if len(self._indices) <= _MAX_RENAME_CANDIDATES else []
        candidates = {}
        for name, group in records_by_name.items():
            same_name = self._paths_by_name.get(PurePath(name).name, [])
            renamed = [
                path
                for path in all_paths
                if path not in same_name
                and any(
                    self._match_fingerprint(probe, [path], label_path) is not None
                    for probe in (group[0], group[-1])
                )
            ]
            ranked = sorted(same_name, key=lambda path: -_count_common_suffix(name, path))
            candidates[name] = ranked + renamed
        return candidates

    def _match_fingerprint(
        self, record: LabelRecord, paths: list[Path], label_path: Path
    ) -> int | None:
        """Return the first frame of `paths` that has the position and pixels of `record`."""
        for path in paths:
            if (index := self._indices[path].get(record.frame)) is None:
                continue
            fingerprint = self._get_fingerprint(index)
            if fingerprint == record.fingerprint:
                return index
            # A corrupt frame has no fingerprint, so its path has to identify it.
            if not fingerprint and _is_exact_name(record.file, path, label_path):
                return index
        return None

    def _match_ids(self, ids: tuple[str, str], index: int) -> int | None:
        """Return `index` if that frame has the series and event `ids`, or else search the run."""
        if index < len(self._run):
            try:
                frame = self._run.read_frame(index)
            except CorruptError:
                if self._run.locate_frame(index)[0].series == ids[0]:
                    return index
            else:
                if (frame.series, frame.event) == ids:
                    return index
        return self._index_by_ids.get(ids)

    @cached_property
    def _index_by_ids(self) -> dict[tuple[str, str], int | None]:
        """The frame index by series and event; None where several frames share those."""
        indices: dict[tuple[str, str], int | None] = {}
        for index in range(len(self._run)):
            with suppress(CorruptError):
                frame = self._run.read_frame(index)
                ids = frame.series, frame.event
                indices[ids] = None if ids in indices else index
        return indices

    def _find_sidecar_owner(self, records: Sequence[LabelRecord], label_path: Path) -> Path | None:
        """Return the one of several input files whose frames `NAME.labels.csv` counts, if any."""
        if len(self._indices) < 2 or not label_path.name.endswith(_SIDECAR_SUFFIX):
            return None
        stem, directory = label_path.name.removesuffix(_SIDECAR_SUFFIX), label_path.parent.resolve()
        owners = [path for path in self._indices if path.stem == stem]
        owners = [path for path in owners if path.parent.resolve() == directory] or owners
        if len(owners) == 1 and all(record.frame in self._indices[owners[0]] for record in records):
            return owners[0]
        return None

    def _match_file_names(
        self, records: Sequence[LabelRecord], label_path: Path
    ) -> dict[str, Path | None]:
        """Return the input file, or None, for each name that a record without a hash uses.

        A name that is not the exact path of an input logs a warning, and matches only with
        `allow_moved`. Raises InputError if two such names fit one input equally well.
        """
        names = dict.fromkeys(record.file for record in records if record.file)
        unverified = {record.file for record in records if not record.fingerprint}
        paths: dict[str, Path | None] = {}
        names_by_path = defaultdict(list)
        for name in names:
            same_name = self._paths_by_name.get(PurePath(name).name, [])
            if name in unverified:
                paths[name] = path = _choose_file(name, label_path, same_name)
            else:
                path = next((p for p in same_name if _is_exact_name(name, p, label_path)), None)
            if path:
                names_by_path[path].append(name)
        moved = []
        for path, rivals in names_by_path.items():
            inexact = [name for name in rivals if not _is_exact_name(name, path, label_path)]
            paths |= dict.fromkeys(inexact)
            # Two recorded paths are two runs, so at most one of them can be this file.
            if len(inexact) == len(rivals):
                best = sorted(inexact, key=lambda name: -_count_common_suffix(name, path))
                scores = [_count_common_suffix(name, path) for name in best[:2]]
                if self._allow_moved and len(best) > 1 and scores[0] == scores[1]:
                    raise InputError(
                        f"{label_path} names {best[0]} and {best[1]}, and either could be {path}; "
                        "write the files' current paths in it"
                    )
                paths[best[0]] = path if self._allow_moved else None
                moved.append((best[0], path))
        if moved:
            outcome = "assuming" if self._allow_moved else "without --labels, not assuming"
            log.warning(
                "%s has no fingerprints for %d moved files; %s that %s is now %s",
                *(label_path, len(moved), outcome, *moved[0]),
            )
        return paths


def _choose_file(name: str, label_path: Path, paths: list[Path]) -> Path | None:
    """Return the one of `paths` that is the file `name`, or else shares most of its path suffix.

    Raises InputError if two match equally well.
    """
    if existing := _find_existing_file(name, label_path):
        identical = [path for path in paths if path.samefile(existing)]
        # A bare name that exists beside the labels may still mean a copy elsewhere.
        if identical or len(PurePath(name).parts) > 1:
            return identical[0] if identical else None
    best = sorted(paths, key=lambda path: -_count_common_suffix(name, path))
    if len(best) > 1 and _count_common_suffix(name, best[0]) == _count_common_suffix(name, best[1]):
        raise InputError(f"{label_path} names {name}: {best[0]} or {best[1]}? Use full paths")
    return best[0] if best else None


def _is_exact_name(name: str, path: Path, label_path: Path) -> bool:
    """Return True if `name` resolves to `path`, or is a whole suffix of it."""
    if _count_common_suffix(name, path) == len(PurePath(name).parts):
        return True
    existing = _find_existing_file(name, label_path)
    return existing is not None and path.samefile(existing)


def _count_common_suffix(name: str, path: Path) -> int:
    """Return the number of trailing path components that `name` and `path` share."""
    pairs = zip(PurePath(name).parts[::-1], path.absolute().parts[::-1], strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _find_existing_file(name: str, label_path: Path) -> Path | None:
    """Resolve `name` against the directory of `label_path`, then against the working directory."""
    candidates = label_path.parent / name, Path(name)
    return next(filter(os.path.isfile, candidates), None)  # Path.is_file raises for a long name


def get_run_ids(run: FileRun, indices: Sequence[int]) -> np.ndarray:
    """Return an integer for each of `indices` that identifies the frame's file.

    Files that hold a single frame share the id of their directory.
    """
    origins = [get_frame_origin(run, index) for index in indices]
    multi_frame_files = {path for path, position in origins if position}
    names = [str(path if path in multi_frame_files else path.parent) for path, _ in origins]
    return np.unique(names, return_inverse=True)[1]
