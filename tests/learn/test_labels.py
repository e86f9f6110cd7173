import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hitfinder.config.detector import InputSettings
from hitfinder.errors import InputError
from hitfinder.learn.label_files import LabelLog, read_label_records
from hitfinder.learn.labels import find_labelled_files, read_labels
from hitfinder.sources import open_run
from tests.learn.commands import build_stream_text


def write_frames(path, frames=4):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file["entry_1/data_1/data"] = np.zeros((frames, 64, 64), "u2")
    return path


def match_labels(label_path, *files):
    with open_run(files, InputSettings()) as run:
        return read_labels([label_path], run)


@pytest.fixture
def match_text(tmp_path):
    """Return a function that matches label text to a.cxi and b.cxi, of four frames each."""
    files = write_frames(tmp_path / "a.cxi"), write_frames(tmp_path / "b.cxi")

    def match_labels_text(text, encoding="utf-8"):
        (tmp_path / "labels").write_bytes(text.encode(encoding))
        return match_labels(tmp_path / "labels", *files)

    return match_labels_text


@pytest.mark.parametrize(
    "text",
    [
        "file,frame,label\na.cxi,1,hit\nb.cxi,2,miss\n",
        "\ufeffFile;Frame;Label\r\na.cxi;1;HIT\r\n;;\r\n\r\nb.cxi;2.0;Miss",
        'label\tnote\tframe\tfile\nhit\t"x\ty"\t1\ta.cxi\nmiss\t\t2\t/moved/since/b.cxi\n',
        "# a comment\nindex, label\n1, hit\n6, miss\n7,\n",
        "index,verdict,file\n6,miss,\n1,hit,w1.cxi\n0,unclassified,w1.cxi\n",
        "index,crystal,visible_spots\n1,1,10\n6,0,0\n",
        "file,frame,label\na.cxi,0,hit\na.cxi,1,miss\na.cxi,1,hit\na.cxi,0,unknown\nb.cxi,2,miss\n",
        "a.cxi [   2] HIT\nb.cxi [3] MISS\nother.h5 [1] HIT\n",
    ],
)
def test_each_text_format_gives_the_same_labels(match_text, text):
    assert match_text(text) == {1: "hit", 6: "miss"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "heading"),
        ("1,hit\n", "heading"),
        ("index,label\n1,hti\n", "line 2: 'hti' is not a label"),
        ("index,label\n-1,hit\n", "line 2: `index` must be a whole number"),
        ("index,label\n8,hit\n", "last is 7"),
        ("a.cxi [1] HIT\na.cxi [0] HIT\n", "line 2"),
        ("# hitfinder labels, version 2\nindex,label\n", "newer"),
    ],
)
def test_bad_labels_are_refused_with_the_cause(match_text, text, cause):
    with pytest.raises(InputError, match=cause):
        match_text(text)


def test_another_encoding_is_named(match_text):
    with pytest.raises(InputError, match="UTF-8"):
        match_text("index,label\n1,hit\n", "utf-16")


def test_any_text_gives_records_or_an_input_error(tmp_path):
    pieces = ["file,frame,label", "index;label", "\n", ",", ";", '"', "1", "hit", " [", "] ", "\0"]

    @given(st.lists(st.sampled_from(pieces) | st.text(max_size=3), max_size=20))
    def check_text(parts):
        (tmp_path / "labels").write_text("".join(parts), "utf-8")
        try:
            assert all(record.frame >= 0 for record in read_label_records(tmp_path / "labels"))
        except InputError as error:
            assert "labels" in str(error)

    check_text()


def test_indexed_means_hit_and_not_indexed_means_unknown(match_text):
    assert match_text(build_stream_text("/old/b.cxi", {"//0": False, "//3": True})) == {7: "hit"}


def test_a_real_stream(test_data):
    records = read_label_records(test_data / "files" / "test.stream")
    assert records[0].file.endswith("035103_1824f.h5")
    assert not any(record.file.endswith("035217_1eb28.h5") for record in records)


@pytest.fixture
def same_name_files(tmp_path):
    return [write_frames(tmp_path / run / "data.cxi") for run in ("r1", "r2")]


def test_a_moved_file_is_matched_by_its_path_suffix(same_name_files, tmp_path):
    label_path = tmp_path / "labels.csv"
    label_path.write_text("file,frame,label\n/elsewhere/r2/data.cxi,0,hit\n")
    assert match_labels(label_path, *same_name_files) == {4: "hit"}


def test_an_existing_file_does_not_match_another_of_its_name(same_name_files, tmp_path):
    label_path = tmp_path / "labels.csv"
    label_path.write_text("file,frame,label\nr2/data.cxi,0,hit\n")
    assert match_labels(label_path, same_name_files[0]) == {}


def test_an_ambiguous_file_name_is_refused(same_name_files, tmp_path):
    label_path = tmp_path / "labels.csv"
    label_path.write_text("file,frame,label\ndata.cxi,0,hit\n")
    with pytest.raises(InputError, match="full paths"):
        match_labels(label_path, *same_name_files)


def test_the_log_is_read_back_and_grows(tmp_path):
    frames, path = write_frames(tmp_path / '=odd, "name".cxi'), tmp_path / "labels.csv"
    LabelLog(path).append_label(frames, 1, "hit", "")
    path.write_text(path.read_text().rstrip())  # as an editor may leave it
    LabelLog(path).append_label(frames, 2, "maybe", "")
    assert match_labels(path, *find_labelled_files([path])) == {1: "hit", 2: "maybe"}


def test_the_log_leaves_other_files_alone(tmp_path):
    frames = write_frames(tmp_path / "a.cxi")
    before = frames.read_bytes()
    with pytest.raises(InputError, match="heading"):
        LabelLog(frames)
    assert frames.read_bytes() == before
