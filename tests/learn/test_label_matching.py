"""A label applies to the frame that it was given to, and to no other."""

import h5py
import numpy as np
import pytest

from hitfinder.config.detector import InputSettings
from hitfinder.errors import InputError
from hitfinder.learn.label_files import LabelLog
from hitfinder.learn.labels import compute_fingerprint, read_labels
from hitfinder.sources import open_run
from tests.learn.commands import build_stream_text

HEADER_WITHOUT_FINGERPRINTS = "# hitfinder labels, version 1\nfile,frame,label\n"


def write_frames(path, seed, **dataset_options):
    path.parent.mkdir(exist_ok=True)
    pixels = np.random.default_rng(seed).poisson(2, (4, 64, 64)).astype("u2")
    with h5py.File(path, "w") as file:
        file.create_dataset("entry_1/data_1/data", data=pixels, **dataset_options)
    return path


def add_label(label_path, data_path, position, label):
    with open_run([data_path], InputSettings()) as run:
        LabelLog(label_path).append_label(
            data_path, position, label, compute_fingerprint(run, position)
        )


def match_labels(label_paths, data_paths, **options):
    with open_run(data_paths, InputSettings()) as run:
        return read_labels(label_paths, run, **options)


@pytest.fixture
def label_path(tmp_path):
    return tmp_path / "labels.csv"


@pytest.fixture
def labelled_run(tmp_path, label_path):
    path = write_frames(tmp_path / "r1" / "data.cxi", seed=1)
    add_label(label_path, path, 2, "hit")
    return path


@pytest.mark.parametrize("directory", ["r1", "r2"])
def test_another_run_of_the_same_name_inherits_nothing(labelled_run, label_path, directory):
    labelled_run.unlink()
    other = write_frames(label_path.parent / directory / "data.cxi", seed=2)
    assert match_labels([label_path], [other]) == {}


@pytest.mark.parametrize("name", ["data.cxi", "renamed.cxi"])
def test_labels_follow_a_moved_run_whose_path_was_reused(labelled_run, label_path, name):
    moved = labelled_run.rename(label_path.with_name(name))
    other = write_frames(labelled_run, seed=2)
    assert match_labels([label_path], [other, moved]) == {6: "hit"}


def test_labels_apply_to_a_recompressed_copy(labelled_run, label_path):
    copy = write_frames(label_path.with_name("data.cxi"), seed=1, compression="gzip")
    assert match_labels([label_path], [copy]) == {2: "hit"}


def test_two_runs_labelled_at_one_path_keep_their_own_labels(labelled_run, label_path):
    first = labelled_run.rename(label_path.with_name("first.cxi"))
    add_label(label_path, write_frames(labelled_run, seed=2), 2, "miss")
    assert match_labels([label_path], [first, labelled_run]) == {2: "hit", 6: "miss"}


@pytest.mark.parametrize(("allow_moved", "expected"), [(True, {1: "hit"}), (False, {})])
def test_a_moved_file_without_fingerprints_needs_allow_moved(label_path, allow_moved, expected):
    label_path.write_text(f"{HEADER_WITHOUT_FINGERPRINTS}/gone/data.cxi,1,hit\n")
    run = write_frames(label_path.with_name("data.cxi"), seed=1)
    assert match_labels([label_path], [run], allow_moved=allow_moved) == expected


def test_a_file_named_exactly_takes_no_labels_of_a_moved_one(label_path):
    label_path.write_text(f"{HEADER_WITHOUT_FINGERPRINTS}/gone/data.cxi,1,hit\n")
    run = write_frames(label_path.with_name("data.cxi"), seed=1)
    add_label(label_path, run, 3, "miss")
    assert match_labels([label_path], [run]) == {3: "miss"}


def test_two_moved_runs_of_a_stream_do_not_both_match_one_file(tmp_path):
    stream = tmp_path / "both.stream"
    chunks = build_stream_text("/gone/r1/data.cxi", {"//0": True})
    stream.write_text(chunks + build_stream_text("/gone/r2/data.cxi", {"//1": True}))
    assert match_labels([stream], [write_frames(tmp_path / "r2" / "data.cxi", 1)]) == {1: "hit"}


def test_two_moved_runs_that_match_equally_are_refused(label_path):
    label_path.write_text("file,frame,label\n/r1/data.cxi,0,hit\n/r2/data.cxi,1,hit\n")
    with pytest.raises(InputError, match="current paths"):
        match_labels([label_path], [write_frames(label_path.with_name("data.cxi"), 1)])


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_adding_to_a_file_without_fingerprints_keeps_its_labels(label_path, newline):
    run = write_frames(label_path.with_name("data.cxi"), seed=1)
    label_path.write_text(f'{HEADER_WITHOUT_FINGERPRINTS}"{run}",0,maybe\n', newline=newline)
    add_label(label_path, run, 1, "hit")
    assert label_path.read_text().splitlines()[1] == "file,frame,label,fingerprint"
    assert match_labels([label_path], [run]) == {0: "maybe", 1: "hit"}


@pytest.mark.parametrize(("names", "expected"), [("ab", {1: "hit"}), ("ba", {5: "hit"}), ("b", {})])
def test_a_frame_table_is_matched_by_ids(tmp_path, label_path, names, expected):
    paths = {name: write_frames(tmp_path / f"{name}.cxi", seed=1) for name in "ab"}
    with open_run([paths["a"]], InputSettings()) as run:
        frame = run.read_frame(1)
    label_path.write_text(f"index,series,event,verdict\n1,{frame.series},{frame.event},hit\n")
    assert match_labels([label_path], [paths[name] for name in names]) == expected


def test_each_sidecar_file_counts_within_its_own_run(tmp_path):
    runs = [write_frames(tmp_path / f"{name}.cxi", seed=1) for name in "ab"]
    sidecars = [run.with_suffix(".labels.csv") for run in runs]
    for sidecar, label in zip(sidecars, ("hit", "miss"), strict=True):
        sidecar.write_text(f"index,label\n1,{label}\n")
    assert match_labels(sidecars, runs) == {1: "hit", 5: "miss"}
