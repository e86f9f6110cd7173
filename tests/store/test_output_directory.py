import csv

import numpy as np
import pytest

from hitfinder.detector.setup import Setup
from hitfinder.errors import InputError
from hitfinder.frame import Verdict
from hitfinder.store.output_directory import LIVE_JOB, REPLAY_JOB, OutputDirectory
from hitfinder.store.rows import Row, escape_csv_text
from tests.store.harness import SHAPE, copy_as_if_killed

SETUP = Setup(SHAPE, np.dtype("u2"))


@pytest.mark.parametrize("name", ["hits.lst", "misses.lst"])
def test_a_directory_with_another_programs_list_is_refused(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=name):
        OutputDirectory(tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_each_geometry_has_its_own_list_name(directory):
    names = [directory.register_layout(SETUP, text) for text in ("first", "second", "first")]
    assert names == ["hits", "hits-2", "hits"]


def test_an_edited_geometry_is_not_overwritten(directory):
    directory.register_layout(SETUP, "first")
    (directory.path / "hits.geom").write_text("refined")
    directory.register_layout(SETUP, "first")
    assert (directory.path / "hits.geom").read_text() == "refined"


def test_a_replay_cannot_resume_after_a_live_run_has_appended(directory):
    directory.claim_for_job(REPLAY_JOB)
    directory.append_rows([Row(0, "s", "0", Verdict.MISS, 0.0)])
    directory.claim_for_job(LIVE_JOB)
    with pytest.raises(InputError, match="other inputs or settings"):
        directory.claim_for_job(REPLAY_JOB)


@pytest.mark.parametrize("text", ["=1+1", " @SUM(A1)", "+x", "-x", 'a,"b"\r\nc', "\t=1", "\x1b[2J"])
def test_untrusted_text_is_logged_as_one_cell_that_is_no_formula(directory, text):
    directory.append_rows([Row(0, text, text, Verdict.MISS, 0.0, reason=text)])
    _, line = (directory.path / "frames.csv").read_text().splitlines()
    (cells,) = csv.reader([line])
    assert cells[3] == "miss"
    assert cells[1].isprintable()
    assert cells[1].lstrip()[0] not in "=+-@"


def test_ordinary_ids_are_not_escaped():
    ids = ["17", "-3", "run 5/é", "1000:4"]
    assert list(map(escape_csv_text, ids)) == ids


def test_a_field_becomes_a_column_when_it_first_appears(directory):
    fields_by_row = [{}, {"delay": 1.5, "score": "=x"}, {"laser": 2**40, "delay": 2}]
    for index, fields in enumerate(fields_by_row):
        directory.append_rows([Row(index, "s", str(index), Verdict.MISS, 0.0, fields=fields)])
    with OutputDirectory(copy_as_if_killed(directory)) as reopened:
        reopened.append_rows([Row(3, "s", "3", Verdict.MISS, 0.0, fields={"laser": 0})])
        assert reopened.state.totals.row_count == 4
        with (reopened.path / "frames.csv").open() as file:
            lines = list(csv.reader(file))
    assert [line[16:] for line in lines] == [
        ["delay", "field_score", "laser"],
        ["", "", ""],
        ["1.5", "'=x", ""],
        ["2", "", "1099511627776"],
        ["", "", "0"],
    ]
