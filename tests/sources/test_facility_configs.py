from pathlib import Path

import numpy as np
import pytest

from hitfinder import config, sources
from hitfinder.detector import describe_detector, validate_detector_files
from hitfinder.detector.setup import Metadata
from hitfinder.frame import Frame, Image
from hitfinder.sources.events import SeriesStart

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"
DETECTORS = {
    "european-xfel": ("AGIPD", (8192, 128), (16,)),
    "lcls": ("ePix10k2M", (5632, 384), (16,)),
    "sacla": ("MPCCD", (8192, 512), ()),
    "swissfel": ("JUNGFRAU 4M", (4096, 1024), ()),
    "synchrotron": ("EIGER2", (1062, 1028), ()),
}


def test_every_facility_is_covered():
    assert {path.stem for path in CONFIG_DIRECTORY.glob("*.toml")} == {"hitfinder", *DETECTORS}


@pytest.mark.parametrize("name", DETECTORS)
def test_a_config_receives_its_detectors_frames(name):
    detector_name, shape, modules = DETECTORS[name]
    settings = config.load_config(CONFIG_DIRECTORY / f"{name}.toml")
    validate_detector_files(settings.detector)
    sender, decoder = (
        sources.create_protocol(settings.input.protocol, settings.input) for _ in range(2)
    )
    sent = Frame("1", "0", {"threshold_1": Image.from_array(np.zeros(shape, np.uint32))})
    messages = list(sender.encode_events([SeriesStart("1", Metadata(modules=modules)), sent]))
    if assembler := decoder.create_assembler(1):
        messages = [
            (0, ready_messages, 0)
            for _, parts, _ in messages
            for ready_messages in assembler.add(parts)
        ]

    start, *_, frame = (event for _, parts, _ in messages for event in decoder.decode(parts))

    assert set(settings.input.fields) <= set(frame.fields)
    setup = describe_detector(
        frame.image.shape, frame.image.dtype, start.metadata, settings.detector
    ).setup
    assert (setup.detector, setup.shape, setup.unjudgeable) == (detector_name, shape, "")
