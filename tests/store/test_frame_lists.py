import os

import pytest

from hitfinder.frame import Verdict
from hitfinder.store.output_directory import OutputDirectory
from hitfinder.store.recovery import recover_files
from hitfinder.store.rows import KeepReason
from tests.store.harness import copy_as_if_killed

FIRST_FILE, SECOND_FILE = "frames_s_w0001_0001.cxi", "frames_s_w0001_0002.cxi"


def write_mixed_frames(harness):
    """Write a hit, a sampled miss, two other misses, an unclassified frame and a maybe."""
    harness.write_frame()
    for kept_as in (KeepReason.SAMPLE, KeepReason.SELF_TEST, KeepReason.KEEP_ALL):
        harness.write_frame(verdict=Verdict.MISS, kept_as=kept_as)
    harness.write_frame(verdict=Verdict.UNCLASSIFIED)
    harness.write_frame(verdict=Verdict.MAYBE)


def format_lines(cxi_path, slots):
    return "".join(f"{cxi_path} //{slot}\n" for slot in slots)


@pytest.fixture
def two_layout_path(directory, harness):
    """A copy of a directory with the mixed frames in each of two layouts."""
    write_mixed_frames(harness)
    harness.set_geometry("another geometry", file_group=2)
    write_mixed_frames(harness)
    harness.close()
    return copy_as_if_killed(directory)


@pytest.mark.parametrize(
    ("name", "slots"), [("hits", [0, 1, 5]), ("misses", [1, 2, 3]), ("unjudged", [4])]
)
def test_each_list_names_its_frames(directory, harness, name, slots):
    write_mixed_frames(harness)
    (cxi_path,) = harness.close()
    assert (directory.path / f"{name}.lst").read_text() == format_lines(cxi_path, slots)


@pytest.mark.parametrize("has_miss_lists", [True, False], ids=["relocated", "created"])
def test_opening_a_copy_gives_each_layout_a_current_miss_list(two_layout_path, has_miss_lists):
    file_by_list = {"misses.lst": FIRST_FILE, "misses-2.lst": SECOND_FILE}
    for name in () if has_miss_lists else file_by_list:
        (two_layout_path / name).unlink()
    with OutputDirectory(two_layout_path):
        for name, file_name in file_by_list.items():
            expected = format_lines(two_layout_path / file_name, [1, 2, 3])
            assert (two_layout_path / name).read_text() == expected


def test_an_absent_miss_list_is_created_for_a_file_without_hits(directory, harness):
    harness.write_frame(verdict=Verdict.MISS, kept_as=KeepReason.WARMUP)
    harness.close()
    path = copy_as_if_killed(directory)
    (path / "misses.lst").unlink()
    with OutputDirectory(path):
        assert (path / "misses.lst").read_text() == format_lines(path / FIRST_FILE, [0])


@pytest.mark.parametrize("has_miss_list", [True, False])
def test_recovery_lists_the_misses_of_an_open_file_once(directory, harness, has_miss_list):
    write_mixed_frames(harness)
    directory.append_rows(harness.rows[:3])
    path = copy_as_if_killed(directory)
    harness.close()
    if not has_miss_list:
        (path / "misses.lst").unlink()
    with OutputDirectory(path) as reopened:
        recover_files(reopened)
    assert (path / "misses.lst").read_text() == format_lines(path / FIRST_FILE, [1, 2, 3])


def test_an_incomplete_last_line_of_a_miss_list_is_removed(two_layout_path):
    with (two_layout_path / "misses-2.lst").open("a") as file:
        file.write("/truncated")
    with OutputDirectory(two_layout_path):
        expected = format_lines(two_layout_path / SECOND_FILE, [1, 2, 3])
        assert (two_layout_path / "misses-2.lst").read_text() == expected


def test_miss_lists_are_synced(two_layout_path, monkeypatch):
    synced_inodes = set()
    with OutputDirectory(two_layout_path) as directory:
        monkeypatch.setattr(os, "fsync", lambda fd: synced_inodes.add(os.fstat(fd).st_ino))
        directory.sync_files()
    names = {path.name for path in two_layout_path.iterdir() if path.stat().st_ino in synced_inodes}
    assert {"misses.lst", "misses-2.lst"} <= names
