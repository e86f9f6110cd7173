"""Simulate a run, replay it, and index hitfinder's output with DIALS, unedited.

    micromamba create -p dials -c conda-forge dials
    python -m tools.index_with_dials dials/bin [--frames 60]

Fails unless 80% of the strong single-lattice hits index with the simulated cell.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

CELL = (79, 79, 38, 90, 90, 90)
MIN_VISIBLE_SPOTS = 40  # of a strong hit
EDGE_TOLERANCE = 0.02  # relative
MIN_INDEXED_SHARE = 0.8


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def read_cell_edges(path):
    """Return the sorted cell edges in the DIALS experiment file `path`, by (file name, slot)."""
    experiment_list = json.loads(path.read_text())
    edges_by_frame = {}
    for experiment in experiment_list["experiment"]:
        if "crystal" not in experiment:
            continue
        images, crystal = (
            experiment_list[part][experiment[part]] for part in ("imageset", "crystal")
        )
        frame_key = Path(images["images"][0]).name, images["single_file_indices"][0]
        edges_by_frame[frame_key] = sorted(
            np.linalg.norm(crystal[f"real_space_{axis}"]) for axis in "abc"
        )
    return edges_by_frame


def run_trial(dials_directory, work_directory, frame_count):
    """Simulate, replay and index `frame_count` frames; return True if enough hits indexed."""

    def run_command(*arguments):
        environment = os.environ | {"PATH": f"{dials_directory}{os.pathsep}{os.environ['PATH']}"}
        command = list(map(str, arguments))
        subprocess.run(
            command, cwd=work_directory, env=environment, stdout=subprocess.DEVNULL, check=True
        )

    hitfinder = sys.executable, "-m", "hitfinder"
    sample_options = "--crystal-share", 0.8, "--spots", MIN_VISIBLE_SPOTS, 300, "--cell", *CELL
    run_command(*hitfinder, "simulate", "-o", "run.cxi", "--frames", frame_count, *sample_options)
    run_command(*hitfinder, "replay", "run.cxi", "-o", "out")
    run_command(dials_directory / "dials.import", *sorted((work_directory / "out").glob("*.cxi")))
    run_command(dials_directory / "dials.find_spots", "imported.expt", "min_spot_size=2", "nproc=1")
    cell_options = f"unit_cell={','.join(map(str, CELL))}", "space_group=P422"
    run_command(
        dials_directory / "dials.ssx_index",
        "imported.expt",
        "strong.refl",
        *cell_options,
        "nproc=1",
    )

    truth = {row["index"]: row for row in read_csv(work_directory / "run.labels.csv")}
    strong_hits = [
        (row["file"], int(row["slot"]))
        for row in read_csv(work_directory / "out/frames.csv")
        if row["verdict"] == "hit"
        and truth[row["index"]]["lattices"] == "1"
        and int(truth[row["index"]]["visible_spots"]) >= MIN_VISIBLE_SPOTS
    ]
    edges_by_frame = read_cell_edges(work_directory / "indexed.expt")
    edges = np.array(
        [edges_by_frame[frame_key] for frame_key in strong_hits if frame_key in edges_by_frame]
    ).reshape(-1, 3)
    correct_count = np.isclose(edges, sorted(CELL[:3]), rtol=EDGE_TOLERANCE).all(1).sum()
    print(
        f"{correct_count} of {len(strong_hits)} strong single-lattice hits indexed with the right "
        f"cell; median edges {np.median(edges, 0).round(2)} A"
    )
    return correct_count >= MIN_INDEXED_SHARE * len(strong_hits) > 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dials", type=Path, help="the directory that holds dials.import")
    parser.add_argument("--frames", type=int, default=60)
    parser.add_argument("--work", type=Path, help="a new directory in which to keep the files")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = args.work or Path(temporary_directory)
        work_directory.mkdir(exist_ok=True)
        sys.exit(not run_trial(args.dials.absolute(), work_directory.absolute(), args.frames))
