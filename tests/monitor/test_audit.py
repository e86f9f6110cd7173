"""The audit of the veto, on streams and logs written by the tests."""

from contextlib import closing

import h5py
import numpy as np
import pytest

from hitfinder.monitor.audit import AuditState, VetoAudit
from hitfinder.monitor.frame_lookup import FrameLookup
from hitfinder.run.input_ids import InputIdResolver
from tests.monitor.stream_text import format_chunk, format_crystal, format_header

STORED_FILE = "frames_w0001_0001.cxi"
CRYSTAL = format_crystal(cell=(79, 79, 38, 90, 90, 90), lattice="tetragonal")
# Frames 0 to 11 are hits, 12 to 15 stored misses and 16 to 19 discarded misses.
HIT_COUNT, STORED_COUNT, FRAME_COUNT = 12, 16, 20


def write_log(directory, series="run", first_event=0):
    lines = ["index,series,event,verdict,file,slot"]
    for index in range(FRAME_COUNT):
        verdict = "hit" if index < HIT_COUNT else "miss"
        location = f"{STORED_FILE},{index}" if index < STORED_COUNT else ","
        lines.append(f"{index},{series},{first_event + index},{verdict},{location}")
    (directory / "frames.csv").write_text("\n".join(lines) + "\n")


def write_stream(path, file, slots, crystals=None, options="--peaks=peakfinder8", has_cell=False):
    """Write a chunk for each of `slots`. `crystals` maps the indexed slots to a crystal's text."""
    chunks = (format_chunk(file, slot, (crystals or {}).get(slot, "")) for slot in slots)
    path.write_text(format_header(options, has_cell=has_cell) + "".join(chunks))
    return path


def write_miss_stream(directory, crystals=None, **options):
    slots = range(HIT_COUNT, STORED_COUNT)
    return write_stream(directory / "misses.stream", STORED_FILE, slots, crystals, **options)


def write_hit_stream(directory, crystals):
    write_stream(directory / "hits.stream", STORED_FILE, range(HIT_COUNT), crystals, "--peaks=cxi")


def run_audit(directory, main_stream=None, miss_count=FRAME_COUNT - HIT_COUNT):
    with closing(InputIdResolver({}, directory)) as resolver:
        lookup = FrameLookup(directory / "frames.csv", resolver.resolve_ids)
        audit = VetoAudit(directory, main_stream, lookup)
        audit.read_new_chunks()
        return audit.build_result(miss_count)


def get_listed_misses(result):
    return [(int(miss.row["index"]), miss.is_sample_cell) for miss in result.indexed_misses]


@pytest.fixture
def directory(tmp_path):
    write_log(tmp_path)
    return tmp_path


def test_there_is_no_result_without_a_stream(directory):
    assert run_audit(directory) is None


def test_the_audit_passes_with_a_confidence_limit_if_no_miss_indexes(directory):
    write_miss_stream(directory)
    result = run_audit(directory)
    assert (result.state, result.counts) == (AuditState.PASSED, {"miss, stored": (4, 0)})
    assert "52.7%" in result.message  # 1 - 0.05 ** (1 / 4)


def test_an_indexed_miss_fails_the_audit_and_is_extrapolated(directory):
    write_miss_stream(directory, {13: CRYSTAL})
    result = run_audit(directory, miss_count=200)
    assert (result.state, get_listed_misses(result)) == (AuditState.FAILED, [(13, True)])
    assert "about 50 crystals" in result.message


@pytest.mark.parametrize("has_cell", [False, True])
def test_a_single_lattice_has_a_caveat_unless_a_cell_was_required(directory, has_cell):
    write_miss_stream(directory, {13: CRYSTAL}, has_cell=has_cell)
    assert ("no cell" in run_audit(directory).message) != has_cell


def test_the_streams_of_further_layouts_are_read(directory):
    write_miss_stream(directory, {13: CRYSTAL}).rename(directory / "misses-2.stream")
    assert run_audit(directory).state == AuditState.FAILED


def test_a_frame_in_two_streams_counts_once(directory):
    write_miss_stream(directory, {13: CRYSTAL})
    write_stream(directory / "hits.stream", STORED_FILE, [13], {13: CRYSTAL}, "--peaks=cxi")
    assert run_audit(directory).counts == {"miss, stored": (4, 1)}


@pytest.mark.parametrize("options", ["--peaks=cxi", "--peaks=peakfinder8 --indexing=none"])
def test_a_search_that_cannot_find_a_crystal_is_inconclusive(directory, options):
    write_miss_stream(directory, options=options)
    assert run_audit(directory).state == AuditState.INCONCLUSIVE


def test_an_indexer_that_fails_on_the_hits_is_inconclusive(directory):
    write_miss_stream(directory)
    write_hit_stream(directory, {})
    result = run_audit(directory)
    assert (result.state, result.counts["hit"]) == (AuditState.INCONCLUSIVE, (12, 0))


def test_an_unreadable_stream_is_inconclusive(directory):
    (directory / "misses.stream").write_text("something else")
    result = run_audit(directory)
    assert result.state == AuditState.INCONCLUSIVE
    assert "not a CrystFEL stream" in result.message


@pytest.mark.parametrize(
    ("has_cell", "state"), [(False, AuditState.INCONCLUSIVE), (True, AuditState.FAILED)]
)
def test_unrelated_cells_count_as_noise_unless_a_cell_was_required(directory, has_cell, state):
    crystals = {
        slot: format_crystal(cell=(9 * slot, 150, 200, 80, 85, 70)) for slot in (12, 13, 15)
    }
    write_miss_stream(directory, crystals, has_cell=has_cell)
    result = run_audit(directory)
    assert result.state == state
    assert get_listed_misses(result) == [(12, has_cell), (13, has_cell), (15, has_cell)]


def test_the_cell_of_the_hits_is_recognised_in_another_setting(directory):
    write_hit_stream(directory, dict.fromkeys(range(HIT_COUNT), CRYSTAL))
    centred = format_crystal(cell=(111.7, 111.7, 38, 90, 90, 90), centering="C")
    write_miss_stream(directory, {12: format_crystal(), 14: centred})
    result = run_audit(directory)
    assert (result.state, get_listed_misses(result)) == (
        AuditState.FAILED,
        [(14, True), (12, False)],
    )


def test_discarded_frames_are_found_in_a_stream_of_absent_input_files(directory):
    crystals = {0: CRYSTAL, 17: CRYSTAL}
    stream = write_stream(directory / "a.stream", "/absent/run_master.h5", range(20), crystals)
    result = run_audit(directory, stream)
    assert result.counts == {"hit": (12, 1), "miss, stored": (4, 0), "miss, discarded": (4, 1)}
    assert get_listed_misses(result) == [(17, True)]


@pytest.mark.parametrize("name", ["input.cxi", STORED_FILE])
def test_input_frames_are_matched_by_the_ids_in_their_file(directory, name):
    write_log(directory, series="'=run", first_event=500)
    (directory / STORED_FILE).touch()
    (directory / "input").mkdir()
    with h5py.File(path := directory / "input" / name, "w") as file:
        file.attrs["hitfinder_format"] = 1
        file["entry_1/data_1/data"] = np.zeros((FRAME_COUNT, 32, 32), "u2")
        file["entry_1/result_1/series"] = ["=run"] * FRAME_COUNT
        file["entry_1/result_1/event"] = [str(519 - slot) for slot in range(FRAME_COUNT)]
    stream = write_stream(directory / "a.stream", path, [1], {1: CRYSTAL})
    assert get_listed_misses(run_audit(directory, stream)) == [(18, True)]


def test_a_stream_of_another_run_is_inconclusive(directory):
    result = run_audit(directory, write_stream(directory / "a.stream", "other.h5", range(20)))
    assert (result.state, result.counts) == (AuditState.INCONCLUSIVE, {"not matched": (20, 0)})


def test_repeated_ids_are_not_matched(directory):
    with (directory / "frames.csv").open("a") as file:
        file.write("20,run,17,hit,,\n")
    stream = write_stream(directory / "a.stream", "run.h5", [16, 17], {17: CRYSTAL})
    result = run_audit(directory, stream)
    assert (result.state, result.counts["not matched"]) == (AuditState.INCONCLUSIVE, (1, 1))


def test_a_rewritten_stream_replaces_the_result(directory):
    write_miss_stream(directory, {13: CRYSTAL})
    audit = VetoAudit(directory, None, FrameLookup(directory / "frames.csv"))
    audit.read_new_chunks()
    write_miss_stream(directory)
    assert audit.read_new_chunks()
    assert audit.build_result(8).state == AuditState.PASSED


def test_a_partly_read_stream_does_not_pass(directory):
    write_miss_stream(directory)
    audit = VetoAudit(directory, None, FrameLookup(directory / "frames.csv"))
    audit.read_new_chunks(timeout_s=0)
    assert audit.build_result(8).state == AuditState.INCONCLUSIVE
