"""Compare hitfinder's lattices with those of CrystFEL's xgandalf. CrystFEL must be on the path.

Crystals found, by visible spots, and xgandalf's time:

    python tools/reference/reference_run.py run --frames 400 --crystal-share 0.8 \\
        --cell-index 1 --cell-spread 0.003 --conditions dirty
    hitfinder replay run.cxi --cell run.cell -o out
    python tools/compare_indexing.py table run out

The correlation of partialator's intensities with the true ones:

    python tools/compare_indexing.py render shared
    hitfinder replay shared.cxi --cell shared.cell -o merged
    python tools/compare_indexing.py merge shared merged

Streams and logs are left in the output directory, under `comparison/`.
"""

import argparse
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import gemmi
import h5py
import hdf5plugin
import numpy as np
from scipy.spatial.transform import Rotation

from hitfinder.indexing import (
    Refinement,
    create_unit_cell,
    format_cell_file,
    list_indexamajig_options,
)

DATA_PATH = "entry_1/data_1/data"
XGANDALF_OPTIONS = ("--indexing=xgandalf", "--xgandalf-fast-execution")
PEAKFINDER8_SETTINGS = ((4, 2), (5, 2), (4, 3))  # minimum SNR and pixel count

# The rendered run: lysozyme, whose Laue group is its lattice's, so that indexing is unambiguous
EDGES_A, LAUE_GROUP = np.array([79.1, 79.1, 38.4]), "4/mmm"
SIDE, PIXEL_M, DISTANCE_M, WAVELENGTH_A = 1024, 1.5e-4, 0.15, 1.3
RESOLUTION_A, B_FACTOR = 3.0, 25.0
GEOMETRY = f"""\
wavelength = {WAVELENGTH_A} A
clen = {DISTANCE_M} m
res = {1 / PIXEL_M}
adu_per_photon = 1
data = /{DATA_PATH}
dim0 = %
dim1 = ss
dim2 = fs
p0/min_fs = 0
p0/max_fs = {SIDE - 1}
p0/min_ss = 0
p0/max_ss = {SIDE - 1}
p0/fs = x
p0/ss = y
p0/corner_x = {-SIDE // 2}
p0/corner_y = {-SIDE // 2}
"""


def run_program(arguments, log_path):
    """Run `arguments` with their output in `log_path`, and return the CPU seconds used."""
    environment = {**os.environ, "HDF5_PLUGIN_PATH": hdf5plugin.PLUGIN_PATH}
    start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with log_path.open("w") as log:
        subprocess.run(
            arguments, stdout=log, stderr=log, env=environment, cwd=log_path.parent, check=True
        )
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start


def run_indexamajig(output_directory, name, list_path, geometry_path, options):
    """Return the path of the stream, and the CPU seconds that xgandalf took."""
    stream_path = output_directory / "comparison" / f"{name}.stream"
    stream_path.parent.mkdir(exist_ok=True)
    stream_path.unlink(missing_ok=True)
    files = "-i", list_path, "-g", geometry_path, "-p", output_directory / "hits.cell"
    log_path = stream_path.with_suffix(".log")
    seconds = run_program(
        ["indexamajig", *files, "-o", stream_path, "--profile", *options], log_path
    )
    # The profile is in wall time, so it gives only xgandalf's share of the CPU time.
    xgandalf, total = (
        sum(map(float, re.findall(rf"\({stage} ([\d.]+)", log_path.read_text())))
        for stage in ("xgandalf", "root")
    )
    return stream_path, seconds * xgandalf / max(total, 1e-9)


def integrate_solutions(output_directory):
    """Return the stream of `hits.sol`, and print how many of its lattices were integrated."""
    solution_path = output_directory / "hits.sol"
    header = re.search(
        r"Refined on (\d+) .* width of (\S+)", (output_directory / "refined.geom").read_text()
    )
    refinement = Refinement(lattice_count=int(header[1]), excitation_width=float(header[2]))
    options = "--peaks=cxi", *list_indexamajig_options(solution_path, refinement)
    files = output_directory / "hits.lst", output_directory / "refined.geom"
    stream_path, _ = run_indexamajig(output_directory, "hitfinder", *files, options)
    tables = re.findall(
        r"(?s)after indexing\n.*?\n(.*?)End of reflections", stream_path.read_text()
    )
    lattice_count = len(solution_path.read_text().splitlines())
    print(f"CrystFEL integrated {sum(map(bool, tables))} of {lattice_count} lattices.")
    return stream_path


def index_with_xgandalf(output_directory):
    """Return the stream and the seconds of xgandalf on hitfinder's peak lists."""
    files = output_directory / "hits.lst", output_directory / "hits.geom"
    options = "--peaks=cxi", "--no-revalidate", "--min-peaks=1", *XGANDALF_OPTIONS
    return run_indexamajig(output_directory, "hitfinder-peaks+xgandalf", *files, options)


def compare_crystal_counts(run, output_directory, setting_count):
    with h5py.File(f"{run}.cxi") as file:
        frame_count = len(file[DATA_PATH])
    stream_paths = [output_directory / "hits.sol", integrate_solutions(output_directory)]
    stream_path, seconds = index_with_xgandalf(output_directory)
    stream_paths.append(stream_path)
    print(
        f"xgandalf took {seconds:.1f} s: {1e3 * seconds / frame_count:.1f} ms a frame of the run."
    )
    list_path = output_directory / "comparison" / "all.lst"
    list_path.write_text("".join(f"{run}.cxi //{index}\n" for index in range(frame_count)))
    for snr, pixel_count in PEAKFINDER8_SETTINGS[:setting_count]:
        options = (
            *("--peaks=peakfinder8", "--threshold=0", "--min-res=25", "--min-peaks=4"),
            *(f"--min-snr={snr}", f"--min-pix-count={pixel_count}", *XGANDALF_OPTIONS),
        )
        name = f"pf8-snr{snr}-px{pixel_count}+xgandalf"
        stream_paths.append(
            run_indexamajig(output_directory, name, list_path, f"{run}.geom", options)[0]
        )
    scorer = Path(__file__).parent / "reference" / "score_indexing.py"
    subprocess.run([sys.executable, scorer, run, *stream_paths], check=True)


def get_unique_indices(indices):
    """Return the representative of each row of `indices` under 4/mmm."""
    indices = abs(np.asarray(indices, int))
    return indices[:, :2].max(1), indices[:, :2].min(1), indices[:, 2]


def render_shared_run(run, frame_count, seed):
    """Write a run whose crystals share their intensities, which go to RUN.intensities.npy."""
    rng = np.random.default_rng(seed)
    cell = gemmi.UnitCell(*EDGES_A, 90, 90, 90)
    indices = gemmi.make_miller_array(cell, gemmi.SpaceGroup("P 1"), RESOLUTION_A, unique=False)
    intensities = rng.exponential(size=indices.max(0) + 1)
    lengths = np.linalg.norm(indices / EDGES_A, axis=1)
    own = intensities[get_unique_indices(indices)] * np.exp(-B_FACTOR * lengths**2 / 2)
    widths = np.hypot(2e-4, 1e-3 * lengths)
    y, x = np.mgrid[-4:5, -4:5]
    with h5py.File(f"{run}.cxi", "w") as file:
        frames = file.create_dataset(
            DATA_PATH,
            (frame_count, SIDE, SIDE),
            "u2",
            chunks=(1, SIDE, SIDE),
            **hdf5plugin.Bitshuffle(cname="lz4"),
        )
        for frame_index in range(frame_count):
            a, c = rng.normal(1, 0.003, 2)
            rays = Rotation.random(rng=rng).apply(indices / (EDGES_A * (a, a, c)))
            rays[:, 2] += 1 / WAVELENGTH_A
            sigmas = (np.linalg.norm(rays, axis=1) - 1 / WAVELENGTH_A) / widths
            photons = own * np.exp(-(sigmas**2) / 2) * 2e-4 / widths * 10 ** rng.uniform(1.3, 2.8)
            positions = rays[:, :2] / rays[:, 2:] * DISTANCE_M / PIXEL_M + SIDE / 2 - 0.5
            is_drawn = (abs(sigmas) < 4) & (abs(positions - SIDE / 2) < SIDE / 2 - 6).all(1)
            expected = np.full((SIDE, SIDE), 2.0)
            for (fs, ss), count in zip(positions[is_drawn], photons[is_drawn], strict=True):
                rows, columns = round(ss) + y, round(fs) + x
                profile = np.exp(-((rows - ss) ** 2 + (columns - fs) ** 2) / 1.3)
                expected[rows, columns] += count * profile / profile.sum()
            frames[frame_index] = rng.poisson(expected)
    np.save(f"{run}.intensities.npy", intensities)
    Path(f"{run}.geom").write_text(GEOMETRY)
    unit_cell = create_unit_cell(cell.parameters, "tetragonal")
    Path(f"{run}.cell").write_text(format_cell_file(unit_cell))


def merge_stream(stream_path):
    """Return partialator's intensities by unique indices."""
    merged_path = stream_path.with_suffix(".hkl")
    options = (
        "-y",
        LAUE_GROUP,
        "--model=unity",
        "--iterations=1",
        "--polarisation=none",
        "--no-logs",
    )
    run_program(
        ["partialator", "-i", stream_path, "-o", merged_path, *options],
        stream_path.with_suffix(".merge.log"),
    )
    rows = re.findall(r"(?m)^ *(-?\d+) +(-?\d+) +(-?\d+) +(\S+)", merged_path.read_text())
    table = np.array(rows, float)
    keys = zip(*get_unique_indices(table[:, :3]), strict=True)
    return dict(zip(keys, table[:, 3], strict=True))


def compare_merged_intensities(run, output_directory):
    stream_paths = integrate_solutions(output_directory), index_with_xgandalf(output_directory)[0]
    merged = [merge_stream(stream_path) for stream_path in stream_paths]
    keys = [key for key in merged[0] if key in merged[1]]
    lengths = np.linalg.norm(keys / EDGES_A, axis=1)
    keys = [key for key, length in zip(keys, lengths, strict=True) if length < 1 / RESOLUTION_A]
    expected = np.load(f"{run}.intensities.npy")[tuple(np.transpose(keys))]
    expected *= np.exp(-B_FACTOR * lengths[lengths < 1 / RESOLUTION_A] ** 2 / 2)
    print(f"Correlation with the true intensities, over {len(keys)} common reflections:")
    for stream_path, intensities in zip(stream_paths, merged, strict=True):
        correlation = np.corrcoef(expected, [intensities[key] for key in keys])[0, 1]
        crystal_count = stream_path.read_text().count("--- Begin crystal")
        print(f"{stream_path.stem:28}{crystal_count:6} crystals{correlation:8.3f}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    table, render, merge = map(commands.add_parser, ("table", "render", "merge"))
    for command in (table, render, merge):
        command.add_argument("run", type=Path, help="path of the run, without a suffix")
    for command in (table, merge):
        command.add_argument("output_directory", type=Path, help="of `hitfinder replay --cell`")
    table.add_argument("--settings", type=int, default=3, help="how many of peakfinder8's to try")
    render.add_argument("--frames", type=int, default=400)
    render.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    run = arguments.run.resolve()
    if arguments.command == "render":
        render_shared_run(run, arguments.frames, arguments.seed)
    elif arguments.command == "table":
        compare_crystal_counts(run, arguments.output_directory.resolve(), arguments.settings)
    else:
        compare_merged_intensities(run, arguments.output_directory.resolve())


if __name__ == "__main__":
    main()
