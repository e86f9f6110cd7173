"""Frames of a small detector with a rotated panel, and the plot updates collected from them."""

import time

import numpy as np

from hitfinder.codec import encode
from hitfinder.config.run import MonitorSettings
from hitfinder.detector.context import Context
from hitfinder.detector.setup import Panel, Setup
from hitfinder.frame import PEAK_DTYPE, Frame, Judgement, Verdict
from hitfinder.monitor.collector import PlotDataCollector
from hitfinder.monitor.plot_update import PlotUpdate
from hitfinder.serialization import deserialize, serialize

SHAPE = (2 * 301, 703)
PANELS = (
    Panel("upright", (0, 301), (0, 703), (-400.0, 20.0)),
    Panel("rotated", (301, 602), (0, 703), (320.0, 300.0), fs=(0.0, -1.0), ss=(1.0, 0.0)),
)
# (ss, fs) and the manually computed display position: x to the right of the beam, y below it
SPOTS = {
    (100, 50): (-349.5, -120.5),
    (250, 600): (200.5, -270.5),
    (340, 80): (359.5, -219.5),
    (560, 650): (579.5, 350.5),
}


def create_context(**changes):
    mask = np.zeros(SHAPE, bool)
    mask[150:190, 300:340] = True
    defaults = {"mask": mask, "pixel_m": 1e-4, "distance_m": 0.1, "wavelength_a": 1.3}
    return Context(
        Setup(SHAPE, np.dtype("u2"), PANELS, True, saturation=1000, **defaults | changes)
    )


def create_sample(verdict=Verdict.HIT, score=1.0, series="run", event="0", **fields):
    """Return a frame and its judgement. Unless `verdict` is a miss, it has the four SPOTS."""
    pixels = np.random.default_rng(0).poisson(10, SHAPE).astype("u2")
    spots = [] if verdict == Verdict.MISS else list(SPOTS)
    peaks = np.zeros(len(spots), PEAK_DTYPE)
    for peak, (ss, fs) in zip(peaks, spots, strict=True):
        pixels[ss - 2 : ss + 3, fs - 2 : fs + 3] = 500
        peak["ss"], peak["fs"], peak["maximum"] = ss, fs, 500
    frame = Frame(series, event, {"data": encode(pixels)}, fields)
    return frame, Judgement(verdict, score, peaks=peaks, resolution_a=2.5 if spots else np.nan)


def collect_updates(samples, context=None, first_index=0):
    """Return a new worker's updates for `samples`, after a serialisation round trip."""
    collector, context = PlotDataCollector(), context or create_context()
    collector.apply_settings(MonitorSettings(http="0"), worker_count=1, is_live=True)
    for index, (frame, judgement) in enumerate(samples, first_index):
        collector.record_frame(index, time.time(), frame, judgement, context)
    collector.flush()
    return deserialize(serialize(collector.take_updates()), list[PlotUpdate])
