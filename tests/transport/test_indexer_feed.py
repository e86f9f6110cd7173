"""The messages for a running indexamajig, read as CrystFEL reads them."""

from dataclasses import replace

import msgpack
import numpy as np
import pytest
import zmq

from tests.run.live.shared_run import open_shared_run
from tools.faults import harness

pytestmark = pytest.mark.slow

MASK = np.indices(harness.FRAME_SHAPE)[0] == 7


def get_value(message, requested_key):
    """CrystFEL takes the first key of `message` that is a prefix of `requested_key`."""
    return next(message[key] for key in message if requested_key.startswith(key))


@pytest.fixture(scope="module")
def indexer_run(tmp_path_factory):
    """An indexer requests one frame, and then none during the next 400."""
    url = f"ipc://{tmp_path_factory.mktemp('indexer')}/socket"
    flags = "--indexer", url, "--field", "peak=user_data/none"  # a prefix of the peak list's key
    config = "[live]\nqueue_mb = 2\nstart_wait_s = 100\n[output]\nmiss_share = 0\n"
    with open_shared_run(tmp_path_factory, *flags, config=config) as run:
        detector, daemon = run.detector, run.daemon
        detector.send_start("s", metadata=replace(harness.METADATA, mask=MASK))
        detector.send_images("s", range(3))
        indexer = detector.context.socket(zmq.REQ)
        indexer.rcvtimeo = harness.TIMEOUT_S * 1000
        indexer.connect(url)
        indexer.send(b"next")
        (reply,) = indexer.recv_multipart()
        run.snapshots["message"] = msgpack.unpackb(reply)
        for start in range(3, 403, 20):
            detector.send_images("s", range(start, start + 20))
            daemon.wait_for_metric("frames_total", start + 20)
        daemon.wait_for_metric("faults_total:not_served", 1)
    return run


@pytest.fixture
def message(indexer_run):
    return indexer_run.snapshots["message"]


@pytest.fixture
def geometry(indexer_run):
    lines = (indexer_run.directory / "online.geom").read_text().splitlines()
    return dict(line.split(" = ") for line in lines if " = " in line)


def test_the_logged_command_names_a_geometry_without_an_event_dimension(indexer_run, geometry):
    assert "online.geom" in indexer_run.daemon.log_text
    assert "%" not in geometry.values()


def test_the_geometry_reads_the_distance_and_the_energy_from_the_message(message, geometry):
    assert geometry["clen"] == "distance_m m"
    assert get_value(message, "distance_m") == 0.1
    assert round(get_value(message, geometry["photon_energy"].split()[0])) == 9537


def test_the_image_is_float32_with_nan_at_masked_pixels(message, geometry):
    image = get_value(message, geometry["data"])
    assert (image["type"], message["series"], message["event"]) == ("<f4", "s", "0")
    pixels = np.frombuffer(image["data"], "<f4").reshape(image["shape"])
    np.testing.assert_array_equal(pixels, np.where(MASK, np.nan, harness.get_pixels(0)))


def test_the_peaks_are_floats_at_the_spots(message, geometry):
    peaks = get_value(message, geometry["peak_list"])
    assert len(peaks["fs"]) == len(peaks["ss"]) == len(peaks["intensity"]) > 30
    assert {type(number) for column in peaks.values() for number in column} == {float}
    ss, fs = np.rint([peaks["ss"], peaks["fs"]]).astype(int)
    assert np.median(harness.get_pixels(0)[ss, fs]) > 50


def test_an_idle_indexer_blocks_no_frame_and_unserved_frames_are_counted(indexer_run):
    assert len(indexer_run.rows) == 403
    verdicts = indexer_run.summary["verdicts"]
    assert indexer_run.summary["faults"]["not_served"] == verdicts["hit"] + verdicts["maybe"] - 1
