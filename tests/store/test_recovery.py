import resource

import h5py
import numpy as np
import pytest

from hitfinder.errors import OutputError
from hitfinder.store.journal import read_journal
from hitfinder.store.output_directory import OutputDirectory
from hitfinder.store.recovery import rebuild_files, recover_files
from tests.store.harness import DATA_PATH, copy_as_if_killed, make_pixels


def assert_recovery_restores(path, frame_count):
    """Recover `path` twice; it must hold the first `frame_count` frames, once each."""
    for _ in range(2):
        with OutputDirectory(path) as directory:
            recover_files(directory)
            assert [row.frame_index for row in directory.read_rows()] == list(range(frame_count))
            assert directory.state.totals.kept == frame_count
        (cxi_path,) = path.glob("*.cxi")
        with h5py.File(cxi_path) as file:
            np.testing.assert_array_equal(
                file[DATA_PATH], [make_pixels(index) for index in range(frame_count)]
            )
        assert (path / "hits.lst").read_text().count(".cxi //") == frame_count
        assert not (path / "unfinished").exists()


def test_recovery_does_not_read_the_hdf5_structure(directory, harness):
    harness.write_frames(100)
    directory.append_rows(harness.rows[:60])
    path = copy_as_if_killed(directory)
    harness.close()
    (part_path,) = path.glob("unfinished/*.part")
    original = part_path.read_bytes()
    corrupted = bytearray(b"\xff" * len(original))
    for record in read_journal(part_path.with_suffix(".journal")).frame_records:
        ((offset, size),) = record.chunks
        corrupted[offset : offset + size] = original[offset : offset + size]
    part_path.write_bytes(corrupted)
    with (path / "frames.csv").open("a") as log:
        log.write("60,s,60,h")
    assert_recovery_restores(path, 100)


@pytest.mark.parametrize("suffix", ["journal", "part"])
def test_a_truncated_last_frame_is_omitted(directory, harness, suffix):
    harness.write_frames(3)
    path = copy_as_if_killed(directory)
    harness.close()
    (truncated_path,) = path.glob(f"unfinished/*.{suffix}")
    truncated_path.write_bytes(truncated_path.read_bytes()[:-5])
    assert_recovery_restores(path, 2)


@pytest.mark.parametrize("listed_count", [0, 1, 3])
def test_a_kill_while_publishing_duplicates_no_list_entry(directory, harness, listed_count):
    harness.write_frames(3)
    (journal_path,) = directory.unfinished_directory.glob("*.journal")
    journal_bytes = journal_path.read_bytes()
    (cxi_path,) = harness.close()
    path = copy_as_if_killed(directory)
    (path / "unfinished" / journal_path.name).write_bytes(journal_bytes)
    lines = "".join(f"{path / cxi_path.name} //{slot}\n" for slot in range(listed_count))
    (path / "hits.lst").write_text(lines + "/truncated")
    assert_recovery_restores(path, 3)


def test_a_write_error_names_the_remedy_and_keeps_earlier_frames(directory, harness):
    harness.write_frame()
    (part_path,) = directory.unfinished_directory.glob("*.part")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (part_path.stat().st_size, limits[1]))
    try:
        with pytest.raises(OutputError, match=r"File too large.*hitfinder recover"):
            harness.write_frame()
        with pytest.raises(OutputError):
            harness.writer.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert recover_files(directory) == 1
    assert directory.state.totals.kept == 1


def test_a_writer_tag_in_a_series_name_does_not_select_the_file(directory, harness):
    harness.write_frame(series="w0002")
    assert rebuild_files(directory.unfinished_directory, "w0002_") == []
    assert rebuild_files(directory.unfinished_directory, "w0001_") == ["frames_w0002_w0001_0001"]
    harness.close()


def test_a_foreign_file_with_the_name_of_an_open_file_loses_no_frame(directory, harness):
    harness.write_frames(3)
    path = copy_as_if_killed(directory)
    foreign_path = path / harness.close()[0].name
    foreign_path.write_text("from another run")
    with OutputDirectory(path) as reopened, pytest.raises(OutputError, match="already exists"):
        recover_files(reopened)
    assert foreign_path.read_text() == "from another run"
    foreign_path.unlink()
    assert_recovery_restores(path, 3)


def test_a_kill_just_before_a_rebuilt_file_is_renamed_loses_no_frame(directory, harness):
    harness.write_frames(3)
    path = copy_as_if_killed(directory)
    harness.close()
    (name,) = rebuild_files(path / "unfinished")
    (path / "unfinished" / f"{name}.part").unlink()
    assert_recovery_restores(path, 3)
