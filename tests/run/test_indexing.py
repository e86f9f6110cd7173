"""Indexing through replay, live and the Python API, on a geometry that is off."""

import json
import shutil
import subprocess

import h5py
import numpy as np
import pytest

import hitfinder
from hitfinder.codec import encode
from hitfinder.detector.setup import Metadata
from hitfinder.frame import Frame
from hitfinder.indexing import format_cell_file
from tests.indexing import synthetic
from tools.faults.harness import read_csv, read_summary, run_hitfinder, wait_until

pytestmark = pytest.mark.slow

CELL = synthetic.BRAVAIS_CELLS["tP"]
CRYSTAL_COUNT, BLANK_COUNT = 10, 4
BEAM_PX, DISTANCE_M = (506, 516), 1.02 * synthetic.DISTANCE_M


@pytest.fixture(scope="module")
def bases():
    rng = np.random.default_rng(0)
    return [synthetic.draw_basis(rng, CELL) for _ in range(CRYSTAL_COUNT)]


@pytest.fixture(scope="module")
def frames(bases):
    rng, frames = np.random.default_rng(1), []
    for basis in bases:
        positions = synthetic.project_rays(synthetic.draw_spots(rng, CELL, basis)[0][:50])
        frames.append(synthetic.render_pixels(rng, positions, rng.uniform(40, 200, 50)).values)
    return np.array(
        frames + [synthetic.render_pixels(rng, [], []).values for _ in range(BLANK_COUNT)]
    )


@pytest.fixture(scope="module")
def inputs(frames, tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    with h5py.File(directory / "run.h5", "w") as file:
        file["data"] = frames
    description = synthetic.create_description(BEAM_PX, DISTANCE_M)
    (directory / "off.geom").write_text(description.format_geometry("/data", "/peaks", None, {}))
    (directory / "sample.cell").write_text(format_cell_file(CELL))
    return directory


@pytest.fixture(scope="module")
def replayed(inputs):
    options = "--geometry", inputs / "off.geom", "--cell", inputs / "sample.cell", "--workers", 1
    result = run_hitfinder("replay", inputs / "run.h5", "-o", inputs / "out dir", *options)
    assert result.returncode == 0, result.stderr
    return inputs / "out dir"


def read_solutions(directory):
    """Return the bases in hits.sol, by the event of their frames."""
    events = {
        (row["file"], row["slot"]): row["event"] for row in read_csv(directory / "frames.csv")
    }
    lines = (line.rsplit(" ", 13) for line in (directory / "hits.sol").read_text().splitlines())
    return {
        int(events[path.rpartition("/")[2], slot[2:]]): np.array(values[:9], float).reshape(3, 3)
        for path, slot, *values in lines
    }


def test_replay_writes_the_true_lattices(replayed, bases):
    solutions = read_solutions(replayed)
    assert sorted(solutions) == list(range(CRYSTAL_COUNT))
    assert all(synthetic.is_same_lattice(solutions[n], bases[n], 0.004) for n in solutions)
    counts = [row["lattices"] for row in read_csv(replayed / "frames.csv")]
    assert counts == ["1"] * CRYSTAL_COUNT + ["0"] * BLANK_COUNT


def test_replay_refines_the_geometry_and_warns(replayed):
    description = synthetic.create_description(geometry=replayed / "refined.geom")
    assert description.slab.panels[0].corner == pytest.approx((-512, -512), abs=0.3)
    assert description.setup.distance_m == pytest.approx(synthetic.DISTANCE_M, rel=0.003)
    assert "corner_x = -506" in (replayed / "hits.geom").read_text()
    assert any("x = +6.0" in warning for warning in read_summary(replayed)["warnings"])


def test_report_shows_the_lattices(replayed):
    assert f'"indexed":{CRYSTAL_COUNT}' in (replayed / "report.html").read_text()


@pytest.mark.skipif(not shutil.which("indexamajig"), reason="CrystFEL is not on the path")
def test_printed_command_integrates_every_lattice(replayed):
    command = read_summary(replayed)["next"]["integrate hits.sol"]
    subprocess.run(command, shell=True, check=True, cwd=replayed.parent, capture_output=True)
    stream = (replayed / "refined.stream").read_text()
    assert stream.count("Reflections measured after indexing") == CRYSTAL_COUNT


def test_replay_refuses_a_cell_without_a_geometry(inputs, tmp_path):
    arguments = inputs / "run.h5", "-o", tmp_path / "out", "--cell", inputs / "sample.cell"
    result = run_hitfinder("replay", *arguments)
    assert (result.returncode, "--geometry" in result.stderr) == (2, True)


def test_api_indexes_from_the_first_frame(inputs, frames, bases):
    finder = hitfinder.HitFinder(geometry=inputs / "off.geom", cell=inputs / "sample.cell")
    judgements = list(finder.judge_all(frames))
    assert [len(item.lattices) for item in judgements] == [1] * CRYSTAL_COUNT + [0] * BLANK_COUNT
    assert synthetic.is_same_lattice(judgements[0].lattices[0].basis, bases[0])


def test_wrong_cell_changes_no_verdict(inputs, frames, tmp_path):
    (tmp_path / "wrong.cell").write_text(format_cell_file(synthetic.BRAVAIS_CELLS["oP"]))
    results = [
        [
            (item.verdict, item.lattices)
            for item in hitfinder.HitFinder(
                geometry=inputs / "off.geom", cell=cell, learn=False
            ).judge_all(frames[-6:])
        ]
        for cell in (None, tmp_path / "wrong.cell")
    ]
    assert results[0] == results[1]


def send_frames(detector, frames, first_event=0):
    for event, pixels in enumerate(frames, first_event):
        detector.send_event(Frame("s", str(event), {"threshold_1": encode(pixels)}))


def start_indexing_daemon(start_daemon, detector, inputs, **options):
    daemon = start_daemon("--cell", inputs / "sample.cell", **options)
    daemon.wait_until_ready()
    metadata = Metadata(
        beam_px=BEAM_PX,
        pixel_m=synthetic.PIXEL_M,
        distance_m=DISTANCE_M,
        wavelength_a=synthetic.WAVELENGTH_A,
    )
    detector.send_start("s", metadata=metadata)
    return daemon


def test_live_indexes_once_the_geometry_is_refined(start_daemon, detector, inputs, frames, bases):
    daemon = start_indexing_daemon(start_daemon, detector, inputs)
    send_frames(detector, frames)
    daemon.wait_for_log("lattices put the beam centre")
    send_frames(detector, frames, len(frames))
    metrics = daemon.wait_for_metric("frames_total", 2 * len(frames))
    assert metrics["indexing_crystals_total"] >= CRYSTAL_COUNT
    assert metrics["geometry_beam_offset_pixels:x"] == pytest.approx(6, abs=0.3)
    wait_until(lambda: daemon.get_metrics()["indexing_completeness_ratio"] > 0)
    assert json.loads(daemon.http_get("/api/indexing")[1])["lattices"]["overall"]["crystals"] > 0
    daemon.stop()
    solutions = read_solutions(daemon.output_directory)
    for index, basis in enumerate(bases):
        assert synthetic.is_same_lattice(solutions[len(frames) + index], basis)


def test_live_skips_the_search_under_load(start_daemon, detector, inputs, frames):
    daemon = start_indexing_daemon(start_daemon, detector, inputs, config="[live]\nqueue_mb = 1.2")
    send_frames(detector, frames)
    metrics = daemon.wait_for_metric("frames_total", len(frames))
    daemon.stop()
    rows = read_csv(daemon.output_directory / "frames.csv")
    skipped = [row for row in rows if "indexing skipped" in row["reason"]]
    assert len(skipped) == metrics["indexing_skipped_frames_total"] > 0
    assert {row["lattices"] for row in skipped} == {""}


def test_real_frames_give_their_reference_lattices(test_data, tmp_path):
    stem = test_data / "serial" / "pilatus6m_chip"
    geometry = stem.with_suffix(".geom").read_text()
    for refined, header in (("1264.999", "1263.4"), ("1317.521", "1318.6"), ("0.248647", "0.25")):
        geometry = geometry.replace(refined, header)
    (tmp_path / "header.geom").write_text(geometry)
    with h5py.File(f"{stem}_spots.h5") as file:
        pixels, mask, expected = file["data"][:], file["mask"][:] > 0, file["reference_basis"][:]
    cell_path = stem.with_suffix(".cell")
    finder = hitfinder.HitFinder(geometry=tmp_path / "header.geom", cell=cell_path, mask=mask)
    for judgement, basis in zip(finder.judge_all(pixels), expected, strict=True):
        assert any(synthetic.is_same_lattice(item.basis, basis) for item in judgement.lattices)
