"""Writing a simulated run to disk: frames, geometry and ground truth."""

import csv
from collections.abc import Iterable
from pathlib import Path

import h5py
import hdf5plugin

from hitfinder.codec import encode
from hitfinder.config.detector import DetectorSettings
from hitfinder.detector import describe_detector
from hitfinder.errors import OutputError
from hitfinder.frame import Verdict
from hitfinder.learn.simulate import Simulator, build_metadata, compute_visibility, get_true_verdict
from hitfinder.store.paths import DATA_PATH, PEAKS_PATH

__all__ = ["write_run"]


def write_run(path: Path, simulator: Simulator, shots: Iterable[int]) -> list[Path]:
    """Simulate the shots numbered `shots` and write them to the CXI file `path`.

    Returns `path` and the geometry, labels and spots files written beside it. Raises OutputError if
    one of them exists or cannot be written.
    """
    paths = [path, *(path.with_suffix(suffix) for suffix in (".geom", ".labels.csv", ".spots.csv"))]
    if existing := next((candidate for candidate in paths if candidate.exists()), None):
        raise OutputError(f"{existing} exists and is never overwritten; choose another name")
    setup = simulator.get_setup()
    description = describe_detector(
        setup.shape, setup.dtype, build_metadata(simulator), DetectorSettings()
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        paths[1].write_text(description.format_geometry(DATA_PATH, PEAKS_PATH, None, {}) or "")
        _write_shots(path, *paths[2:], simulator=simulator, shots=shots)
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error}") from None
    return paths


def _write_shots(
    frames_path: Path,
    labels_path: Path,
    spots_path: Path,
    *,
    simulator: Simulator,
    shots: Iterable[int],
) -> None:
    """Simulate the shots numbered `shots`, and write new frame, label and spot files."""
    shape, dtype = simulator.geometry.shape, simulator.readout.dtype
    with (
        h5py.File(frames_path, "x") as file,
        labels_path.open("x", newline="") as label_file,
        spots_path.open("x", newline="") as spot_file,
    ):
        file["cxi_version"] = 150
        dataset = file.create_dataset(
            DATA_PATH,
            (0, *shape),
            dtype,
            maxshape=(None, *shape),
            chunks=(1, *shape),
            **hdf5plugin.Bitshuffle(cname="lz4"),
        )
        label_writer, spot_writer = csv.writer(label_file), csv.writer(spot_file)
        label_writer.writerow(
            ["index", "label", "crystal", "visible_spots", "lattices", "artefacts"]
        )
        spot_writer.writerow(["index", "ss", "fs", "photons", "snr", "visible"])
        for index, shot_index in enumerate(shots):
            shot = simulator.simulate_shot(shot_index)
            dataset.resize(index + 1, 0)
            dataset.id.write_direct_chunk((index, 0, 0), encode(shot.pixels).data)
            label = get_true_verdict(shot.visible_count)
            is_faint = shot.lattice_count and label is Verdict.MISS
            truth = (
                "faint" if is_faint else label,
                min(shot.lattice_count, 1),
                shot.visible_count,
                shot.lattice_count,
            )
            label_writer.writerow([index, *truth, " ".join(shot.artefacts)])
            for ss, fs, photons, snr, _ in shot.spots:
                numbers = (f"{value:.2f}" for value in (ss, fs, photons, snr))
                spot_writer.writerow([index, *numbers, int(compute_visibility(photons, snr) >= 1)])
