"""Test frames, a fake detector, a daemon process, and an audit of an output directory."""

import csv
import json
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import psutil
import zmq
from prometheus_client.parser import text_string_to_metric_families

from hitfinder.codec import encode
from hitfinder.detector.setup import Metadata
from hitfinder.frame import Frame
from hitfinder.sources import create_protocol
from hitfinder.sources.events import SeriesEnd, SeriesStart

FRAME_SHAPE = (256, 320)
DISTINCT_FRAME_COUNT = 61  # the pixels of event n equal those of event n + 61
WEAK_HIT_SERIES = "weak"  # in the series of this name, each hit is a distinct weak hit
DATA_PATH = "/entry_1/data_1/data"
HITFINDER_COMMAND = [sys.executable, "-m", "hitfinder"]
PROTOCOL = create_protocol("dectris-v2")
METADATA = Metadata(
    "EIGER", beam_px=(160.0, 128.0), pixel_m=75e-6, distance_m=0.1, wavelength_a=1.3
)
TIMEOUT_S = 240
_BACKGROUND_PHOTONS = 2.0  # for each pixel
_WEAK_SPOT_PHOTONS = 36  # about 8 sigma of the background in 3 x 3 pixels


def is_hit(event):
    return int(event) % DISTINCT_FRAME_COUNT % 4 == 0


def get_pixels(event, shape=FRAME_SHAPE, series=""):
    """Return Poisson noise. A hit adds 40 bright spots, or 5 or 6 weak ones in WEAK_HIT_SERIES."""
    if series == WEAK_HIT_SERIES and is_hit(event):
        return _render_weak_hit(int(event), shape)
    return _render_pixels(int(event) % DISTINCT_FRAME_COUNT, shape)


@cache
def _render_pixels(seed, shape):
    rng = np.random.default_rng(seed)
    photons = np.full(shape, _BACKGROUND_PHOTONS)
    y, x = np.mgrid[-4:5, -4:5]
    for _ in range(40 if is_hit(seed) else 0):
        ss, fs = rng.integers(10, np.array(shape) - 10)
        photons[ss - 4 : ss + 5, fs - 4 : fs + 5] += 80 * np.exp(-(x**2 + y**2) / 2)
    return rng.poisson(photons).astype(np.uint16)


def _render_weak_hit(event, shape):
    rng = np.random.default_rng([DISTINCT_FRAME_COUNT, event])
    pixels = rng.poisson(_BACKGROUND_PHOTONS, shape).astype(np.uint16)
    for centre in rng.uniform(10, np.array(shape) - 10, (rng.integers(5, 7), 2)):
        positions = np.rint(rng.normal(centre, 0.6, (_WEAK_SPOT_PHOTONS, 2))).astype(int)
        np.add.at(pixels, tuple(positions.T), 1)
    return pixels


@cache
def _encode_image(seed, shape):
    return encode(_render_pixels(seed, shape))


def make_frame(series, event, shape=FRAME_SHAPE):
    """Return the frame whose only channel is `get_pixels(event, shape, series)`, compressed."""
    if series == WEAK_HIT_SERIES:
        image = encode(get_pixels(event, shape, series))
    else:
        image = _encode_image(int(event) % DISTINCT_FRAME_COUNT, shape)
    return Frame(series, str(event), {"threshold_1": image})


def write_run(path, frame_count, shape=FRAME_SHAPE):
    """Write `frame_count` frames to the HDF5 file `path`, whose stem names their series."""
    with h5py.File(path, "w") as file:
        stack = file.create_dataset(
            DATA_PATH, (frame_count, *shape), "u2", chunks=(1, *shape), **hdf5plugin.Bitshuffle()
        )
        for event in range(frame_count):
            image = make_frame(Path(path).stem, event, shape).image
            stack.id.write_direct_chunk((event, 0, 0), image.data)
    return path


def wait_until(condition, description="the condition", timeout_s=TIMEOUT_S):
    """Poll `condition` and return its first true result. Raise TimeoutError after `timeout_s`."""
    deadline, interval_s = time.monotonic() + timeout_s, 0.02
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {timeout_s} s waiting for {description}")
        interval_s = min(1.2 * interval_s, 0.2)
        time.sleep(interval_s)
    return result


def run_hitfinder(*arguments, **options):
    command = [*HITFINDER_COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def get_worker_processes(process):
    return _find_child_processes(process, "hitfinder.run.worker_process")


def _find_child_processes(process, module_name):
    with suppress(psutil.NoSuchProcess):
        children = psutil.Process(process.pid).children()
        running = [child for child in children if child.status() != "zombie"]
        return [child for child in running if module_name in child.cmdline()]
    return []


class FakeDetector:
    """A socket of `socket_type`, bound at `url`, that sends DECTRIS Stream V2 messages."""

    def __init__(self, socket_type=zmq.PUSH, host="127.0.0.1"):
        self.context = zmq.Context()
        self.socket = self.context.socket(socket_type)
        self.socket.sndhwm, self.socket.sndtimeo = 16, TIMEOUT_S * 1000
        self.url = f"tcp://{host}:{self.socket.bind_to_random_port(f'tcp://{host}')}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.context.destroy(linger=0)

    def restart_socket(self):
        """Replace the socket with a new one at the same `url`, which disconnects its peers."""
        socket_type = self.socket.type
        self.socket.close(linger=0)
        self.socket = self.context.socket(socket_type)

        def try_bind():
            with suppress(zmq.ZMQError):  # ZeroMQ releases the port asynchronously
                return self.socket.bind(self.url)

        wait_until(try_bind, f"the release of {self.url}")

    def send_event(self, event):
        self.socket.send_multipart(PROTOCOL.encode(event), copy=False)

    def send_start(self, series, frame_count=None, metadata=METADATA):
        self.send_event(SeriesStart(series, metadata, frame_count))

    def send_images(self, series, events, shape=FRAME_SHAPE, rate_hz=None):
        start_time = time.monotonic()
        for sent_count, event in enumerate(events):
            if rate_hz:
                time.sleep(max(start_time + sent_count / rate_hz - time.monotonic(), 0))
            self.send_event(make_frame(series, event, shape))

    def send_end(self, series):
        self.send_event(SeriesEnd(series))

    def send_series(self, series, frame_count, **options):
        self.send_start(series, frame_count)
        self.send_images(series, range(frame_count), **options)
        self.send_end(series)


class DaemonProcess:
    """`hitfinder live` on `url`. `config` is its settings file's text; `options` go to Popen."""

    def __init__(self, url, output_directory, *arguments, config="", command_prefix=(), **options):
        self.output_directory = output_directory = Path(output_directory)
        self.config_path = output_directory.with_suffix(".toml")
        self.config_path.write_text(config)
        self._log_path = output_directory.with_suffix(".log")
        flags = ["-o", output_directory, "--config", self.config_path]
        flags += ["--http", "0", "--log-format", "json", *arguments]
        urls = [url] if isinstance(url, str) else url
        command = [*command_prefix, *HITFINDER_COMMAND, "live", *urls, *map(str, flags)]
        with self._log_path.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def log_text(self):
        return self._log_path.read_text()

    def wait_for_log(self, text):
        return wait_until(
            lambda: self._assert_running() and text in self.log_text, f"a log line with {text!r}"
        )

    def http_get(self, path):
        self.wait_for_log("/metrics")
        url = self.log_text.split("the metrics are at ")[1].split("/metrics")[0]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(url + path, timeout=30) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def wait_until_ready(self):
        wait_until(lambda: self.http_get("/readyz")[0] == 200, "readiness")
        time.sleep(0.2)  # for the last worker's connection
        return self

    def get_metrics(self):
        """Return values by name without `hitfinder_`: the sum over labels, and `name:label`."""
        values = Counter()
        for family in text_string_to_metric_families(self.http_get("/metrics")[1]):
            for sample in family.samples:
                name = sample.name.removeprefix("hitfinder_")
                values[name] += sample.value
                for label in sample.labels.values():
                    values[f"{name}:{label}"] = sample.value
        logged, lost = values["frames_total"], values["lost_frames_total"]
        assert values["received_frames_total"] == logged + lost + values["in_flight_frames"]
        assert values["in_flight_frames"] >= 0
        return values

    def wait_for_metric(self, name, minimum):
        wait_until(lambda: self.get_metrics()[name] >= minimum, f"{name} >= {minimum}")
        return self.get_metrics()

    def get_workers(self):
        return get_worker_processes(self.process)

    def get_relay(self):
        (relay,) = _find_child_processes(self.process, "hitfinder.transport.relay")
        return relay

    def stop(self, signal_number=signal.SIGTERM):
        """Send `signal_number`, assert a clean exit, and return the content of summary.json."""
        self.process.send_signal(signal_number)
        assert self.process.wait(10 * TIMEOUT_S) == 0, self.log_text
        assert "Traceback" not in self.log_text, self.log_text
        return read_summary(self.output_directory)

    def _assert_running(self):
        assert self.process.poll() is None, self.log_text
        return True


def read_summary(output_directory):
    return json.loads((Path(output_directory) / "summary.json").read_text())


def read_csv(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def read_verdicts(output_directory):
    """Return a replay's sorted rows without the file names and scores, which may vary."""
    keys = ("index", "series", "event", "verdict", "spots", "kept_as", "context")
    return sorted(
        tuple(row[key] for key in keys) for row in read_csv(Path(output_directory) / "frames.csv")
    )


def audit_output(output_directory, *, check_pixels=True):
    """Assert that frames.csv, the CXI files, the lists and the totals agree; return the rows.

    With `check_pixels`, each stored frame must equal `get_pixels` of its ids.
    """
    output_directory = Path(output_directory).resolve()
    rows = read_csv(output_directory / "frames.csv")
    repeated = [index for index, count in Counter(r["index"] for r in rows).items() if count > 1]
    assert not repeated, f"frames {repeated} are logged twice"
    open_files = list(output_directory.glob("unfinished/*"))
    assert not open_files, f"{open_files} are still open"
    kept_rows = {(row["file"], int(row["slot"])): row for row in rows if row["kept"] == "1"}
    _audit_cxi_files(output_directory, kept_rows, check_pixels)
    _audit_lists(output_directory, kept_rows)
    summary = read_summary(output_directory)
    assert (summary["frames"], summary["kept"]) == (len(rows), len(kept_rows)), summary
    assert +Counter(summary["verdicts"]) == Counter(row["verdict"] for row in rows), summary
    assert summary["received"] == summary["frames"] + summary["lost"], summary
    return rows


def _audit_cxi_files(output_directory, kept_rows, check_pixels):
    stored_slots = set()
    for path in output_directory.glob("*.cxi"):
        with h5py.File(path) as file:
            results, stack = file["/entry_1/result_1"], file[DATA_PATH]
            assert {len(column) for column in results.values()} == {len(stack)}, path
            for slot, index in enumerate(results["index"][:]):
                row = kept_rows[path.name, slot]
                assert row["index"] == str(index), (row, index)
                stored_slots.add((path.name, slot))
                if check_pixels:
                    expected = get_pixels(row["event"], stack.shape[1:], row["series"])
                    assert np.array_equal(stack[slot], expected), row
    absent_slots = kept_rows.keys() - stored_slots
    assert not absent_slots, f"{absent_slots} are logged as kept, but are in no file"


def _audit_lists(output_directory, kept_rows):
    is_listed_by_pattern = {
        "hits*.lst": lambda row: row["verdict"] in ("hit", "maybe") or row["kept_as"] == "sample",
        "misses*.lst": lambda row: row["verdict"] == "miss",
        "unjudged.lst": lambda row: row["verdict"] == "unclassified",
    }
    for pattern, is_listed in is_listed_by_pattern.items():
        paths = output_directory.glob(pattern)
        actual = Counter(line for path in paths for line in path.read_text().splitlines())
        expected = Counter(
            f"{output_directory / name} //{slot}"
            for (name, slot), row in kept_rows.items()
            if is_listed(row)
        )
        assert actual == expected, (
            f"{pattern} lacks {list(expected - actual)} and adds {list(actual - expected)}"
        )
