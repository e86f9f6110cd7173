"""Each facility's protocol, and raw frames, from the socket to the output directory."""

import filecmp
import shlex
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path

import h5py
import numpy as np
import pytest
import zmq

from hitfinder.config import load_config
from hitfinder.detector.setup import Metadata
from hitfinder.frame import Frame, Image
from hitfinder.run.replay import run_replay
from hitfinder.sources import create_protocol
from hitfinder.sources.events import SeriesEnd, SeriesStart
from tools.faults import harness

pytestmark = pytest.mark.slow

CLASSIFIED_VERDICTS = {"hit", "maybe", "miss"}
JUNGFRAU_SHAPE = (1024, 1024)
PEDESTAL = np.random.default_rng(0).integers(2000, 3000, JUNGFRAU_SHAPE).astype("u2")
PHOTON_KEV, ADU_PER_KEV = 4, 41.5
SECOND_CHANNEL_PATH = "/entry_1/data_2/data"


def read_stored_pixels(directory, row, dataset_path=harness.DATA_PATH):
    with h5py.File(directory / row["file"]) as file:
        return file[dataset_path][int(row["slot"])]


def read_rows_by_event(directory):
    return {row["event"]: row for row in harness.audit_output(directory, check_pixels=False)}


def write_geometry(path, shape, panel_count):
    row_count, column_count = shape[0] // panel_count, shape[1]
    lines = ["clen = 0.1", "photon_energy = 4000", "res = 13333", "adu_per_photon = 1"]
    for index in range(panel_count):
        values = {
            "min_ss": index * row_count,
            "max_ss": (index + 1) * row_count - 1,
            "min_fs": 0,
            "max_fs": column_count - 1,
            "fs": "x",
            "ss": "y",
            "corner_x": -column_count // 2,
            "corner_y": (index - 1) * (row_count + 9),
        }
        lines += [f"p{index}/{key} = {value}" for key, value in values.items()]
    path.write_text("\n".join(lines))
    return path


def test_recorded_v2_messages_are_each_classified_once(start_daemon, detector, test_data):
    daemon = start_daemon(workers=2).wait_until_ready()
    paths = sorted((test_data / "wire").glob("v2_*/*.cbor"))
    for path in paths:
        detector.socket.send(path.read_bytes())
    image_count = sum("image" in path.name for path in paths)
    daemon.wait_for_metric("frames_total", image_count)
    summary = daemon.stop()
    rows = harness.audit_output(daemon.output_directory, check_pixels=False)
    assert len(rows) == summary["kept"] == image_count == 15
    assert {row["verdict"] for row in rows} <= CLASSIFIED_VERDICTS
    channel_counts = []
    for path in daemon.output_directory.glob("*.cxi"):
        with h5py.File(path) as file:
            channel_counts.append(sum(name.startswith("data_") for name in file["entry_1"]))
    assert channel_counts.count(3) == 4


def test_recorded_v1_messages_are_classified_after_a_corrupt_header(
    start_daemon, detector, test_data
):
    daemon = start_daemon("--protocol", "dectris-v1").wait_until_ready()
    paths = sorted((test_data / "wire").glob("v1_*/msg*"))
    for _, parts in groupby(paths, lambda path: (path.parent, path.name[:5])):
        detector.socket.send_multipart([part.read_bytes() for part in parts])
    daemon.wait_for_metric("frames_total", 10)
    summary = daemon.stop()
    rows = harness.audit_output(daemon.output_directory, check_pixels=False)
    assert len(rows) == 10
    assert {row["verdict"] for row in rows} <= CLASSIFIED_VERDICTS
    assert summary["faults"]["damaged_start"] == 1
    images = [read_stored_pixels(daemon.output_directory, row) for row in (rows[0], rows[-1])]
    assert [int(image.sum(dtype="u8")) for image in images] == [164540197071459, 16473358719]


def test_the_karabo_bridge_simulator_is_split_into_pulses(start_daemon, monkeypatch):
    server = pytest.importorskip("karabo_bridge.server")
    monkeypatch.setattr("karabo_bridge.simulation.AGIPD.pulses", 4)
    bridge = server.SimServerInThread("tcp://127.0.0.1:*", datagen="zeros")
    bridge.data = islice(bridge.data, 3)
    url = bridge.server_socket.last_endpoint.decode()
    with bridge:
        daemon = start_daemon("--protocol", "karabo", "--axes", "module,fs,ss,frame", url=url)
        daemon.wait_for_metric("frames_total", 12)
        summary = daemon.stop()
    rows = harness.audit_output(daemon.output_directory, check_pixels=False)
    assert len({row["train_id"] for row in rows}) == 3
    assert len({row["event"] for row in rows}) == summary["verdicts"]["miss"] == 12
    assert (summary["missing"], summary["faults"]) == (0, {})
    assert read_stored_pixels(daemon.output_directory, rows[0]).shape == (8192, 128)


def run_karabo_daemon(root, module_counts):
    """Return the output directory for trains of three pulses from two modules.

    `module_counts` maps each train id to the number of modules that deliver it.
    """
    sources = ["A/DET/0CH0:xtdf", "A/DET/1CH0:xtdf"]
    protocol = create_protocol("karabo", load_config(None, {"input.sources": sources}).input)

    def encode_train(train_id, module_index):
        frames = []
        for pulse_id in range(3):
            image = Image.from_array(harness.get_pixels(pulse_id + 3).astype("f4"))
            fields = {"train_id": train_id, "pulse_id": pulse_id, "laser": pulse_id % 2}
            frames.append(Frame("A", f"{train_id}:{pulse_id}", {"data": image}, fields))
        ((_, parts, _),) = protocol.encode_events(frames)
        part_count = len(parts) // 2
        return parts[module_index * part_count :][:part_count]

    flags = "--protocol", "karabo", "--field", "laser=laser", "--group-by", "laser"
    flags += "--geometry", write_geometry(root / "a.geom", harness.FRAME_SHAPE, 2)
    config = f"[input]\nsources = {sources}\n[workers]\ncount = 1\n"
    with (
        harness.FakeDetector(zmq.REP) as first,
        harness.FakeDetector(zmq.REP) as second,
        harness.DaemonProcess(
            [first.url, second.url], root / "out", *flags, config=config
        ) as daemon,
    ):
        daemon.wait_until_ready()
        for train_id, module_count in module_counts.items():
            for module_index, bridge in enumerate([first, second][:module_count]):
                assert bridge.socket.recv() == b"next"
                bridge.socket.send_multipart(encode_train(train_id, module_index))
        daemon.wait_for_metric("frames_total", 3 * len(module_counts))
        daemon.stop()
    return daemon.output_directory


@pytest.fixture(scope="module")
def karabo_directory(tmp_path_factory):
    """Train 12 is lost, and train 14 lacks a module. Pulse 1 of each train is a hit."""
    return run_karabo_daemon(tmp_path_factory.mktemp("karabo"), {10: 2, 11: 2, 13: 2, 14: 1})


def test_karabo_modules_are_assembled(karabo_directory):
    rows = read_rows_by_event(karabo_directory)
    assert (len(rows), rows["10:1"]["verdict"]) == (12, "hit")
    np.testing.assert_array_equal(
        read_stored_pixels(karabo_directory, rows["10:1"]), harness.get_pixels(4)
    )
    assert "p1/min_ss = 128" in (karabo_directory / "hits.geom").read_text()


def test_an_absent_karabo_module_is_masked_and_counted(karabo_directory):
    row = read_rows_by_event(karabo_directory)["14:1"]
    assert (row["verdict"], row["missing_modules"]) == ("hit", "1")
    assert np.isnan(read_stored_pixels(karabo_directory, row)[128:]).all()
    assert harness.read_summary(karabo_directory)["faults"] == {"missing_module": 3, "unfit": 2}


def test_blanks_of_a_train_with_a_module_dropout_are_unclassified(karabo_directory):
    rows = read_rows_by_event(karabo_directory)
    verdicts = [rows[event]["verdict"] for event in ("13:0", "14:0", "14:2")]
    assert verdicts == ["miss", "unclassified", "unclassified"]


def test_a_karabo_module_that_never_delivers_does_not_prevent_misses(tmp_path):
    directory = run_karabo_daemon(tmp_path, {10: 1, 11: 1})
    verdicts = [row["verdict"] for row in read_rows_by_event(directory).values()]
    assert verdicts == ["miss", "hit", "miss"] * 2
    assert harness.read_summary(directory)["faults"] == {"missing_module": 6}


def test_a_lost_karabo_train_is_counted(karabo_directory):
    assert harness.read_summary(karabo_directory)["missing"] == 1


def test_karabo_fields_are_logged_and_group_the_verdicts(karabo_directory):
    assert read_rows_by_event(karabo_directory)["14:1"]["laser"] == "1"
    groups = harness.read_summary(karabo_directory)["groups"]
    assert {label: counts["hit"] for label, counts in groups.items()} == {"0": 0, "1": 4}


def test_lclstreamer_ranks_connect_to_a_bound_daemon(start_daemon, detector, tmp_path):
    url, protocol = f"ipc://{tmp_path}/ranks", create_protocol("lclstreamer")
    daemon = start_daemon("--protocol", "lclstreamer", "--bind", url=url).wait_until_ready()
    ranks = [detector.context.socket(zmq.PUSH) for _ in range(2)]
    for rank in ranks:
        rank.connect(url)
    for number in range(12):
        timestamp = harness.DISTINCT_FRAME_COUNT * 10**12 * (number + 1) + number
        ranks[number % 2].send_multipart(protocol.encode(harness.make_frame("7", timestamp)))
    daemon.wait_for_metric("frames_total", 12)
    summary = daemon.stop()
    assert len(harness.audit_output(daemon.output_directory)) == 12
    assert (summary["verdicts"]["hit"], summary["missing"], summary["faults"]) == (3, 0, {})


def render_raw_pixels(event):
    noise = np.random.default_rng(event).normal(0, 12, JUNGFRAU_SHAPE)
    signal = harness.get_pixels(event, JUNGFRAU_SHAPE) * (PHOTON_KEV * ADU_PER_KEV) / 2
    return (PEDESTAL + signal + noise).astype("u2")


@pytest.fixture(scope="module")
def dark_path(tmp_path_factory):
    """A dark in the format of PSI's pedestal files."""
    path = tmp_path_factory.mktemp("dark") / "dark.h5"
    with h5py.File(path, "w") as file:
        file["gains"] = np.array([PEDESTAL, PEDESTAL + 12000, PEDESTAL + 12000], "f4")
        file["pixel_mask"] = np.zeros(JUNGFRAU_SHAPE, "u1")
    return path


@pytest.fixture(scope="module")
def jungfrau_directory(dark_path, tmp_path_factory):
    """The output for two modules' raw frames 0 to 8, of which the publisher dropped 4 and 5."""
    root = tmp_path_factory.mktemp("jungfrau")
    frames = [
        Frame("run", str(event), {"data": Image.from_array(render_raw_pixels(event))})
        for event in (0, 1, 2, 3, 6, 7, 8)
    ]
    events = [SeriesStart("run", Metadata("JUNGFRAU", raw=True)), *frames, SeriesEnd("run")]
    flags = "--protocol", "sls", "--workers", 2, "--dark", dark_path
    flags += "--geometry", write_geometry(root / "jf.geom", JUNGFRAU_SHAPE, 2)
    with (
        harness.FakeDetector(zmq.XPUB) as first,
        harness.FakeDetector(zmq.XPUB) as second,
        harness.DaemonProcess([first.url, second.url], root / "out", *flags) as daemon,
    ):
        daemon.wait_until_ready()
        sockets = first.socket, second.socket
        for socket in sockets:
            socket.setsockopt(zmq.XPUB_NODROP, 1)
            socket.recv()  # the subscription
        for socket_index, parts, _ in create_protocol("sls").encode_events(events):
            sockets[socket_index].send_multipart(parts)
        daemon.wait_for_metric("frames_total", len(frames))
        daemon.stop()
    return daemon.output_directory


def test_raw_jungfrau_modules_are_assembled_and_classified(jungfrau_directory):
    rows = read_rows_by_event(jungfrau_directory)
    assert {event for event, row in rows.items() if row["verdict"] == "hit"} == {"0", "8"}


def test_frames_that_a_publisher_drops_are_counted_as_missing(jungfrau_directory):
    summary = harness.read_summary(jungfrau_directory)
    assert (summary["missing"], summary["faults"]) == (2, {})


def test_a_raw_frame_is_stored_raw_and_corrected(jungfrau_directory):
    row, raw_pixels = read_rows_by_event(jungfrau_directory)["8"], render_raw_pixels(8)
    np.testing.assert_array_equal(read_stored_pixels(jungfrau_directory, row), raw_pixels)
    corrected = read_stored_pixels(jungfrau_directory, row, SECOND_CHANNEL_PATH)
    expected = (raw_pixels - PEDESTAL.astype(float)) / ADU_PER_KEV
    np.testing.assert_allclose(corrected[9:99, 9:99], expected[9:99, 9:99], 1e-5, 1e-3)


def test_the_geometry_and_the_nxmx_entry_name_the_corrected_pixels(jungfrau_directory):
    assert f"data = {SECOND_CHANNEL_PATH}" in (jungfrau_directory / "hits.geom").read_text()
    row = read_rows_by_event(jungfrau_directory)["8"]
    with h5py.File(jungfrau_directory / row["file"]) as file:
        assert file["/entry/data/data"] == file[SECOND_CHANNEL_PATH]


def test_the_dark_is_copied_into_the_output_directory(jungfrau_directory, dark_path):
    row = read_rows_by_event(jungfrau_directory)["8"]
    with h5py.File(jungfrau_directory / row["file"]) as file:
        constants_directory = jungfrau_directory / file[SECOND_CHANNEL_PATH].attrs["constants"]
    assert filecmp.cmp(constants_directory / "dark.h5", dark_path, shallow=False)


def test_raw_frames_without_a_dark_are_stored_and_classified_later(dark_path, tmp_path, caplog):
    with h5py.File(tmp_path / "raw.h5", "w") as file:
        file["data"] = [render_raw_pixels(event) for event in range(5)]
    config = load_config(None, {"detector.name": "jungfrau-1m"})
    first = run_replay([tmp_path / "raw.h5"], tmp_path / "out", config)
    assert first.verdicts["unclassified"] == first.kept == 5
    assert "hitfinder dark" in caplog.text
    config_path = Path(shlex.split(first.next["judge the unclassified"])[-1])
    assert load_config(config_path).detector.name == "jungfrau-1m"
    config = load_config(config_path, {"detector.dark": dark_path})
    second = run_replay([tmp_path / "out/unjudged.lst"], tmp_path / "later", config)
    assert (second.verdicts["hit"], second.verdicts["unclassified"]) == (2, 0)


def test_a_per_frame_mask_is_applied_stored_and_named_in_the_geometry(start_daemon, detector):
    daemon = start_daemon().wait_until_ready()
    detector.send_start("s", metadata=replace(harness.METADATA, frame_masks=True))
    pixels = harness.get_pixels(0)
    for event, mask in enumerate([np.zeros(harness.FRAME_SHAPE, bool), pixels > 8]):
        channels = {"data": Image.from_array(pixels), "mask": Image.from_array(mask.astype("u1"))}
        detector.send_event(Frame("s", str(event), channels))
    daemon.wait_for_metric("frames_total", 2)
    daemon.stop()
    directory = daemon.output_directory
    unmasked_row, masked_row = harness.audit_output(directory, check_pixels=False)
    assert int(masked_row["spots"]) < int(unmasked_row["spots"]) / 2
    np.testing.assert_array_equal(read_stored_pixels(directory, masked_row), pixels)
    stored_mask = read_stored_pixels(directory, masked_row, SECOND_CHANNEL_PATH)
    np.testing.assert_array_equal(stored_mask, pixels > 8)
    assert f"mask1_data = {SECOND_CHANNEL_PATH}" in (directory / "hits.geom").read_text()
