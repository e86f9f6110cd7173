"""Real frames, through `judge` and through `replay`."""

import csv
import subprocess
import sys

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest

pytestmark = pytest.mark.slow

HITS = [
    "frames/bruker_ccd_spots", "frames/eiger16m_weak_spots", "frames/eiger2_4m_spots",
    "frames/kappaccd_broad_spots", "frames/pilatus6m_grid_spots", "frames/rayonix_lcls_spots",
    "serial/mpccd_spots", "serial/pilatus6m_chip_spots",
]  # fmt: skip
CSPAD_BLANKS = "serial/cspad_jet_blank"


def read_frames(test_data, name):
    with h5py.File(test_data / f"{name}.h5") as file:
        mask = file["mask"][:] != 0 if "mask" in file else False
        return [np.ma.array(frame, mask=mask) for frame in file["data"]]


def replay_file(path, output_directory):
    command = [sys.executable, "-m", "hitfinder", "replay", path, "-o", output_directory]
    subprocess.run([*command, "--workers", "1"], check=True, capture_output=True)
    with (output_directory / "frames.csv").open() as file:
        return [row["verdict"] for row in csv.DictReader(file)]


@pytest.mark.parametrize("name", HITS)
def test_judge_keeps_frames_with_spots(test_data, judge, name):
    assert {judge(frame).verdict for frame in read_frames(test_data, name)} <= {"hit", "maybe"}


@pytest.mark.parametrize("name", HITS)
def test_replay_keeps_frames_with_spots(test_data, tmp_path, name):
    verdicts = replay_file(test_data / f"{name}.h5", tmp_path)
    assert verdicts and set(verdicts) <= {"hit", "maybe"}


def test_judge_vetoes_cspad_blanks(test_data, judge):
    verdicts = [judge(frame).verdict for frame in read_frames(test_data, CSPAD_BLANKS)]
    assert verdicts.count("miss") >= 4


def test_six_weak_spots_on_a_cspad_blank_are_kept(test_data, judge, factory):
    for frame in read_frames(test_data, CSPAD_BLANKS):
        factory.shape = frame.shape
        photons = factory.rng.poisson(factory.draw_spots(factory.pick_positions(6), 21, sigma=0.6))
        assert judge((frame + 22 * photons).astype(frame.dtype)).verdict in ("hit", "maybe")
