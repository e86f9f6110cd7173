"""CrystFEL indexes and integrates hitfinder's output, by the commands that hitfinder prints."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import h5py
import numpy as np
import pytest

from hitfinder.learn.simulate import Beam, Detector, Experiment, Sample, Simulator

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

HITFINDER = [sys.executable, "-m", "hitfinder"]
TIMEOUT_S = 600
# indexamajig would try TakeTwo first, which can take minutes for a frame with several lattices.
INDEXING_OPTIONS = ["--indexing=xgandalf"]
# This mode suffices for the simulated single lattices, but not for real frames with four or more.
FAST_MODE_OPTION = "--xgandalf-fast-execution"
DTYPES = ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f4", "f8"]
CELL_EDGES_A = (79.0, 79.0, 38.0)
CELL_TEXT = """CrystFEL unit cell file version 1.0
lattice_type = tetragonal
centering = P
unique_axis = c
a = 79 A
b = 79 A
c = 38 A
al = 90 deg
be = 90 deg
ga = 90 deg
"""


def run_command(arguments, **options):
    """Run `arguments` and return its output, asserting that it succeeds."""
    process = subprocess.run(
        arguments, capture_output=True, text=True, timeout=TIMEOUT_S, check=False, **options
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@contextmanager
def start_process(arguments, log_path):
    with log_path.open("w") as log:
        process = subprocess.Popen(
            arguments, stdout=log, stderr=log, cwd=log_path.parent, start_new_session=True
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):  # indexamajig's workers would outlive it
            os.killpg(process.pid, signal.SIGKILL)
        process.wait(TIMEOUT_S)


def wait_until(predicate, process, log_path):
    """Return the first true result of `predicate`, while `process` runs."""
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := predicate()):
        assert process.poll() is None and time.monotonic() < deadline, log_path.read_text()
        time.sleep(0.2)
    return result


def read_chunks(stream_path):
    text = stream_path.read_text() if stream_path.exists() else ""
    return re.findall(r"----- Begin chunk -----(.*?)----- End chunk -----", text, re.DOTALL)


def assert_integrated(chunk, cell_edges_a):
    """Assert that `chunk` has a crystal with `cell_edges_a`, and spots where it predicts them."""
    cell = re.search(r"Cell parameters (\S+) (\S+) (\S+) nm", chunk)
    assert cell, chunk[:1500]
    edges_a = sorted(10 * float(edge) for edge in cell.groups())
    assert edges_a == pytest.approx(sorted(cell_edges_a), rel=0.02)
    table = chunk.split("Reflections measured after indexing\n")[1].split("End of reflections")[0]
    intensity, sigma = np.loadtxt(table.splitlines()[1:], usecols=(3, 4), unpack=True)
    assert np.count_nonzero(intensity > 4 * sigma) >= 15


def index_replay(directory, inputs, geometry_path, cell_path, *indexer_options):
    """Replay `inputs`, run each printed indexing command, and return the chunks of the streams."""
    options = ["-o", directory / "out", "--geometry", geometry_path, "--workers", "1"]
    output = run_command([*HITFINDER, "replay", *inputs, *options])
    for command in re.findall(r"^To index \S+: (.*)$", output, re.MULTILINE):
        extra_options = shlex.join(["-p", str(cell_path), *INDEXING_OPTIONS, *indexer_options])
        run_command(f"{command} {extra_options}", shell=True, cwd=directory)
    return [chunk for path in sorted(directory.glob("out/*.stream")) for chunk in read_chunks(path)]


def index_live(directory, input_path, geometry_path, cell_path, frame_count):
    """Stream `input_path` to `live --indexer`, run its logged command, and return the chunks."""
    url, stream_path = f"ipc://{directory}/in", directory / "out/hits.stream"
    live_log, indexer_log = directory / "live.log", directory / "indexamajig.log"
    options = ["-o", directory / "out", "--geometry", geometry_path, "--workers", "1"]
    options += ["--indexer", f"ipc://{directory}/ix", "--log-format", "json"]
    with start_process([*HITFINDER, "live", url, *options], live_log) as live:
        run_command([*HITFINDER, "stream", input_path, "--bind", url])
        match = wait_until(
            lambda: re.search(r'"to index live: (?:[^"\\]|\\.)*"', live_log.read_text()),
            live,
            live_log,
        )
        command = shlex.split(json.loads(match[0]).removeprefix("to index live: "))
        command += ["-p", cell_path, *INDEXING_OPTIONS]
        with start_process(command, indexer_log) as indexer:
            wait_until(lambda: len(read_chunks(stream_path)) >= frame_count, indexer, indexer_log)
    return read_chunks(stream_path)


@pytest.fixture(params=["int32", "uint32"])
def pilatus_inputs(request, test_data, tmp_path):
    """The paths of two real frames of the parameter's type, their geometry and their cell."""
    frames_path = test_data / "serial/pilatus6m_chip_spots.h5"
    if request.param == "uint32":
        with h5py.File(frames_path) as source, h5py.File(tmp_path / "run.h5", "w") as target:
            target["data"] = source["data"][()].astype(np.uint32)  # the flags become 2**32 - n
            target["mask"] = source["mask"][()]
        frames_path = tmp_path / "run.h5"
    return frames_path, *(
        test_data / f"serial/pilatus6m_chip.{suffix}" for suffix in ("geom", "cell")
    )


def test_real_frames_index_from_files(pilatus_inputs, tmp_path):
    frames_path, geometry_path, cell_path = pilatus_inputs
    chunks = index_replay(tmp_path, [frames_path], geometry_path, cell_path)
    assert len(chunks) == 2
    for chunk in chunks:
        assert_integrated(chunk, [96.4] * 3)


def test_real_frames_index_live(pilatus_inputs, tmp_path_factory):
    directory = tmp_path_factory.mktemp("live")  # short, for the sockets' paths
    chunks = index_live(directory, *pilatus_inputs, frame_count=2)
    assert len(chunks) == 2
    for chunk in chunks:
        assert_integrated(chunk, [96.4] * 3)


def write_geometry(path, setup):
    """Write the geometry of `setup`. Several panels are modules, on an axis of their own."""
    is_modular = len(setup.panels) > 1
    lines = [f"wavelength = {setup.wavelength_a} A", f"clen = {setup.distance_m} m"]
    lines += [f"res = {1 / setup.pixel_m}", "adu_per_photon = 1", "data = /data", "dim0 = %"]
    lines += [f"dim{1 + is_modular} = ss", f"dim{2 + is_modular} = fs"]
    for index, panel in enumerate(setup.panels):
        keys = {"min_ss": 0, "max_ss": panel.rows[1] - panel.rows[0] - 1}
        keys |= {"min_fs": 0, "max_fs": panel.columns[1] - 1}
        keys |= {"corner_x": panel.corner[0], "corner_y": panel.corner[1]}
        keys |= {"fs": "{:+f}x {:+f}y".format(*panel.fs), "ss": "{:+f}x {:+f}y".format(*panel.ss)}
        keys |= {"dim1": index} if is_modular else {}
        lines += [f"p{index}/{key} = {value}" for key, value in keys.items()]
    path.write_text("\n".join(lines) + "\n")


@pytest.mark.parametrize("modules", [(1, 1), (2, 2)], ids=["one_module", "four_modules"])
def test_simulated_hits_of_every_type_index(modules, tmp_path):
    module_shape = 640 // modules[0], 640 // modules[1]
    detector = Detector(modules, module_shape, stacked=True)
    sample = Sample(crystal_share=1, second_lattice=0, spots=(120, 120))
    simulator = Simulator(Experiment(detector, Beam(distance_px=700), sample), seed=1)
    pixels = simulator.simulate_shot(0).pixels
    if modules != (1, 1):
        pixels = pixels.reshape(-1, *module_shape)
    for dtype in DTYPES:
        limit = 120 if np.dtype(dtype).itemsize == 1 else 30_000
        with h5py.File(tmp_path / f"{dtype}.h5", "w") as file:
            file["data"] = np.minimum(pixels, limit).astype(dtype)[None]
    write_geometry(tmp_path / "detector.geom", simulator.get_setup())
    (tmp_path / "sample.cell").write_text(CELL_TEXT)
    inputs = [tmp_path / f"{dtype}.h5" for dtype in DTYPES]
    chunks = index_replay(
        tmp_path, inputs, tmp_path / "detector.geom", tmp_path / "sample.cell", FAST_MODE_OPTION
    )
    assert len(chunks) == len(DTYPES)
    for chunk in chunks:
        assert_integrated(chunk, CELL_EDGES_A)
