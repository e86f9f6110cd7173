"""The commands `stream`, `inspect` and `dark`."""

import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

from hitfinder.config.detector import InputSettings
from hitfinder.sources import PROTOCOLS, create_protocol, open_run
from hitfinder.sources.samples.files import WRITERS
from hitfinder.sources.stream_sender import iter_run_events, send_events
from tools.faults import harness

SHAPE = (1024, 1024)
FRAMES = np.array([harness.get_pixels(event) for event in range(4)])


def parse_rows(output):
    return {line[:14].strip(): line[15:] for line in output.splitlines()}


def write_raw_run(path, raw):
    with h5py.File(path, "w") as file:
        file["/data/JF01T02V01/data"] = raw.astype(np.uint16)
        file["/data/JF01T02V01/pulse_id"] = 1000 + np.arange(len(raw))
    return path


def test_inspect_shows_how_a_run_is_read(run_command, tmp_path):
    master, _ = WRITERS["eiger"](FRAMES, tmp_path)
    exit_code, output = run_command("inspect", master)
    assert exit_code == 0
    assert parse_rows(output)["channel"] == "data: 256 x 320 uint16, bslz4; classified and stored"


def test_inspect_fails_for_a_missing_data_file(run_command, tmp_path):
    master, _ = WRITERS["eiger"](FRAMES, tmp_path)
    (tmp_path / "run_data_000002.h5").unlink()
    exit_code, output = run_command("inspect", master)
    assert (exit_code, parse_rows(output)["frames"]) == (1, "2, in 1 series")
    assert "run_data_000002.h5 is missing" in parse_rows(output)["missing"]


def test_inspect_fails_for_frames_that_were_never_written(run_command, tmp_path):
    with h5py.File(tmp_path / "run.h5", "w") as file:
        file.create_dataset("data", FRAMES.shape, "u2", chunks=(1, 256, 320))[:3] = FRAMES[:3]
    exit_code, output = run_command("inspect", tmp_path / "run.h5")
    assert exit_code == 1
    assert "never written" in parse_rows(output)["missing"]


def test_inspect_fails_for_a_truncated_file_late_in_a_series(run_command, tmp_path):
    WRITERS["cbf"](FRAMES, tmp_path)
    path = tmp_path / "shot_00002.cbf"
    path.write_bytes(path.read_bytes()[:20_000])
    exit_code, output = run_command("inspect", tmp_path)
    assert exit_code == 1
    assert path.name in parse_rows(output)["damaged"]


def test_inspect_accepts_a_geometry_whose_mask_is_absent(run_command, test_data):
    exit_code, output = run_command(
        "inspect", test_data / "geom" / "taw10_crystfel_jf-swissfel-16M.geom"
    )
    assert (exit_code, parse_rows(output)["panels"]) == (0, "32")
    assert "run47.JF06T32V01.mask.h5 (absent)" in parse_rows(output)["mask"]


def test_inspect_takes_frames_only_when_allowed(run_command, tmp_path):
    exit_code, output = run_command("inspect", f"ipc://{tmp_path}/none")
    assert exit_code == 2
    assert "add --consume" in output


def test_inspect_reports_a_silent_stream(run_command, tmp_path):
    url = f"ipc://{tmp_path}/none"
    exit_code, output = run_command("inspect", url, "--consume", "--wait", 0)
    assert exit_code != 0
    assert url in output


@pytest.mark.parametrize("name", PROTOCOLS)
def test_inspect_reads_each_protocol(name, run_command, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wire")
    url = f"ipc://{directory}/s"

    def send_first_frame():
        with open_run([WRITERS["cxi"](FRAMES[:1], directory)[0]], InputSettings()) as frames:
            events = list(iter_run_events(frames, pytest.fail))
        return send_events(events[:2], url, create_protocol(name))  # the start and one frame

    with ThreadPoolExecutor(1) as executor:
        send_future = executor.submit(send_first_frame)
        exit_code, output = run_command(
            "inspect", url, "--protocol", name, "--consume", "--wait", 60
        )
    assert (exit_code, send_future.result()) == (0, 1)
    assert "256 x 320 uint16" in parse_rows(output)["channel"]


def test_stream_names_a_busy_port(run_command, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        exit_code, output = run_command(
            "stream", WRITERS["cxi"](FRAMES, tmp_path)[0], "--bind", url
        )
    assert exit_code == 2
    assert f"{url} (Address already in use)" in output


@pytest.fixture(scope="module")
def pedestal():
    return np.random.default_rng(0).normal(3000, 100, SHAPE)


@pytest.fixture(scope="module")
def dark_run_path(pedestal, tmp_path_factory):
    noise = np.random.default_rng(1).normal(0, 10, (12, *SHAPE))
    return write_raw_run(tmp_path_factory.mktemp("raw") / "darks.h5", pedestal + noise)


@pytest.fixture
def dark_path(run_command, dark_run_path, tmp_path):
    exit_code, output = run_command("dark", dark_run_path, "-o", tmp_path / "dark.h5")
    assert exit_code == 0, output
    assert "G0: 12 frames" in output
    return tmp_path / "dark.h5"


@pytest.mark.slow
def test_inspect_lists_the_gain_stages_of_a_dark(run_command, dark_path):
    assert parse_rows(run_command("inspect", dark_path)[1])["stages"] == "G0"


def test_dark_does_not_overwrite_a_file(run_command, dark_run_path, tmp_path):
    (tmp_path / "dark.h5").write_text("mine")
    assert run_command("dark", dark_run_path, "-o", tmp_path / "dark.h5")[0] == 3
    assert (tmp_path / "dark.h5").read_text() == "mine"


def test_inspect_recognises_raw_frames(run_command, dark_run_path):
    assert "frames are raw" in run_command("inspect", dark_run_path)[1]


def process_live(run_path, dark_path, output_directory):
    """Send the two modules of `run_path` to a daemon over two sockets."""
    urls = [f"ipc://{output_directory}-{module_index}" for module_index in range(2)]
    options = "--protocol", "sls", "--dark", dark_path, "--workers", 1
    with harness.DaemonProcess(urls[0], output_directory, urls[1], *options) as daemon:
        daemon.wait_until_ready()
        command = [*harness.HITFINDER_COMMAND, "stream", run_path, "--protocol", "sls"]
        subprocess.run([*command, "--bind", urls[0], "--bind", urls[1]], check=True, timeout=120)
        daemon.wait_for_metric("frames_total", 2)
        daemon.stop()


def process_replay(run_path, dark_path, output_directory):
    options = "--dark", dark_path, "--keep-all"
    result = harness.run_hitfinder("replay", run_path, "-o", output_directory, *options)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("process_run", [process_live, process_replay])
def test_raw_jungfrau_frames_are_corrected_classified_and_stored(
    process_run, pedestal, dark_path, tmp_path_factory
):
    directory = tmp_path_factory.mktemp("raw")  # short enough for an IPC address
    photons = np.array([harness.get_pixels(event, SHAPE) for event in range(2)])
    raw = np.where(photons > 25, 1 << 14 | 9000, pedestal + 415 * photons).astype(np.uint16)
    process_run(write_raw_run(directory / "shots.h5", raw), dark_path, directory / "out")
    rows = {row["event"]: row for row in harness.read_csv(directory / "out/frames.csv")}
    assert {event: row["verdict"] for event, row in rows.items()} == {"1000": "hit", "1001": "miss"}
    slot = int(rows["1000"]["slot"])
    with h5py.File(directory / "out" / rows["1000"]["file"]) as file:
        np.testing.assert_array_equal(file["/entry_1/data_1/data"][slot], raw[0])
        energy_kev = file["/entry_1/data_2/data"][slot]
    assert np.nanmedian(energy_kev[photons[0] == 2]) == pytest.approx(20, abs=0.1)
