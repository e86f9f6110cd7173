import h5py
import numpy as np
import pytest
from extra_data import RunDirectory
from extra_data.components import JUNGFRAU
from extra_data.tests.mockdata import write_file
from extra_data.tests.mockdata.detectors import AGIPDModule
from extra_data.tests.mockdata.jungfrau import JUNGFRAUModule
from extra_data.tests.mockdata.xgm import XGM

from hitfinder import codec
from hitfinder.config.detector import DetectorSettings, InputSettings
from hitfinder.detector import describe_detector
from hitfinder.errors import InputError
from hitfinder.sources import open_run
from hitfinder.sources.samples.files import write_euxfel_module

TRAINS, PULSES = np.array([5, 5, 6, 6, 8]), np.array([0, 4, 0, 4, 0], np.uint64)
DATA = np.random.default_rng(0).random((5, 16, 8, 4), np.float32)


def write_module(directory, module, rows, sequence=0, **extra_values):
    values = {"image.data": DATA[rows, module], "image.pulseId": PULSES[rows]}
    values |= {f"image.{key}": value for key, value in extra_values.items()}
    path = directory / f"CORR-R0007-AGIPD{module:02}-S{sequence:05}.h5"
    write_euxfel_module(path, f"SPB_DET_AGIPD1M-1/DET/{module}CH0:xtdf", TRAINS[rows], values)


def test_modules_are_matched_by_train_and_pulse(tmp_path, stack_pixels):
    for module in set(range(16)) - {4, 9}:
        split = 2 if module % 2 else 4  # files end at different trains
        write_module(tmp_path, module, np.s_[:split])
        write_module(tmp_path, module, np.s_[split:], 1)
    write_module(tmp_path, 9, [3, 4], 1)
    with open_run([tmp_path], InputSettings()) as run:
        frames = [run.read_frame(index) for index in range(len(run))]
        assert [text.removeprefix(f"{tmp_path}/") for text in run.missing_parts] == [
            "CORR-R0007-AGIPD09-S00000.h5 is missing",
            "module 4 of SPB_DET_AGIPD1M-1 is absent",
        ]
    expected = DATA.copy()
    expected[:, 4] = expected[:3, 9] = np.nan
    np.testing.assert_array_equal(stack_pixels(frames), expected.reshape(5, -1, 4))
    assert [frame.event for frame in frames] == ["5:0", "5:4", "6:0", "6:4", "8:0"]
    assert [frame.fields["missing_modules"] for frame in frames] == [2, 2, 2, 1, 1]
    assert ["module 9" in frame.defect for frame in frames] == [True] * 3 + [False] * 2
    assert [frame.defect for frame in frames[3:]] == ["", ""]


def write_run_without_module_4(directory):
    for module in set(range(16)) - {4}:
        write_module(directory, module, np.s_[:])


def test_a_module_without_files_is_reported_but_no_defect(tmp_path, scan_run):
    write_run_without_module_4(tmp_path)
    outcomes, missing = scan_run(tmp_path)
    assert (len(outcomes), outcomes.count("defect")) == (5, 0)
    assert missing == ["module 4 of SPB_DET_AGIPD1M-1 is absent"]


def test_a_module_whose_file_has_no_frames_is_no_defect(tmp_path, read_frames, scan_run):
    write_run_without_module_4(tmp_path)
    write_module(tmp_path, 4, np.s_[:])
    with h5py.File(tmp_path / "CORR-R0007-AGIPD04-S00000.h5", "a") as file:
        file["INDEX/SPB_DET_AGIPD1M-1/DET/4CH0:xtdf/image/count"][:] = 0
    frames = read_frames(tmp_path)
    assert [(frame.fields["missing_modules"], frame.defect) for frame in frames] == [(1, "")] * 5
    assert scan_run(tmp_path)[1] == []


@pytest.mark.parametrize(("writer", "defect_count"), [("AGIPD04", 5), ("DA01", 0)])
def test_a_damaged_file_is_a_defect_if_it_may_hold_the_absent_module(
    writer, defect_count, tmp_path, scan_run
):
    write_run_without_module_4(tmp_path)
    (path := tmp_path / f"CORR-R0007-{writer}-S00000.h5").write_bytes(b"truncated")
    outcomes, missing = scan_run(tmp_path)
    assert (outcomes.count("defect"), missing[0]) == (defect_count, f"{path} is damaged")


def test_one_source_has_its_mask_and_cell_ids(tmp_path, read_frames):
    bits = np.zeros((5, 8, 4), np.uint32)
    bits[3, 2, :2] = 1 << 22, 8
    write_module(tmp_path, 2, np.s_[:], mask=bits, cellId=np.arange(5)[:, None])
    frames = read_frames(tmp_path, sources=("SPB_DET_AGIPD1M-1/DET/2CH0:xtdf",))
    assert np.argwhere(codec.decode(frames[3].channels["mask"])).tolist() == [[2, 1]]
    assert frames[3].fields["cell_id"] == 3


def test_a_train_field_applies_to_each_frame_of_its_train(tmp_path, read_frames):
    write_module(tmp_path, 2, np.s_[:])
    delays = {"data.delay": np.array([0.5, 1.5])}
    write_euxfel_module(tmp_path / "CORR-R0007-DA01-S00000.h5", "A/B/C:x", np.array([5, 6]), delays)
    source = ("SPB_DET_AGIPD1M-1/DET/2CH0:xtdf",)
    frames = read_frames(tmp_path, sources=source, fields={"delay": "A/B/C:x/data.delay"})
    actual = [frame.fields["delay"] for frame in frames]
    assert actual == pytest.approx([0.5, 0.5, 1.5, 1.5, np.nan], nan_ok=True)


def test_an_unknown_field_is_refused(tmp_path, read_frames):
    write_module(tmp_path, 2, np.s_[:])
    with pytest.raises(InputError, match="correct the field delay"):
        read_frames(tmp_path, fields={"delay": "A/B/C:x/data.lag"})


@pytest.fixture(scope="module")
def mock_run(tmp_path_factory):
    """A directory with two detectors and a control source, written by EXtra-data in format 1.2."""
    directory = tmp_path_factory.mktemp("run")
    devices = {
        f"JNGFR0{k}": JUNGFRAUModule(f"FXE_XAD_JF1M/DET/JNGFR0{k}", raw=True) for k in (1, 2)
    }
    devices["AGIPD00"] = AGIPDModule("SPB_DET_AGIPD1M-1/DET/0CH0", frames_per_train=2)
    devices["DA01"] = XGM("SA1_XTD2_XGM/DOOCS/MAIN")
    for name, device in devices.items():
        path = directory / f"RAW-R0012-{name}-S00000.h5"
        write_file(path, [device], ntrains=2, chunksize=1, format_version="1.2")
        with h5py.File(path, "a") as file:
            if name.startswith("JNGFR"):
                adc = file[f"INSTRUMENT/{device.device_id}:daqOutput/data/adc"]
                adc[1, 3] = np.arange(512 * 1024).reshape(512, 1024) % (1000 + int(name[-1]))
            elif name == "AGIPD00":
                file[f"INSTRUMENT/{device.device_id}:xtdf/image/data"][:] = [[[7]], [[9]]]
    return directory


@pytest.mark.slow
def test_a_run_with_two_detectors_needs_sources(mock_run):
    with pytest.raises(InputError, match=r"FXE_XAD_JF1M, SPB_DET_AGIPD1M-1; name one"):
        open_run([mock_run], InputSettings())


@pytest.mark.slow
def test_raw_jungfrau_frames_equal_those_of_extra_data(mock_run):
    flux = {"flux": "SA1_XTD2_XGM/DOOCS/MAIN/pulseEnergy.photonFlux"}
    with open_run([mock_run], InputSettings(sources=("FXE_XAD_JF1M",), fields=flux)) as run:
        frame, [part] = run.read_frame(16 + 3), run.parts
    expected = JUNGFRAU(RunDirectory(mock_run, parallelize=False), raw=True)["data.adc"].ndarray()
    np.testing.assert_array_equal(codec.decode(frame.image), expected[:, 1, 3].reshape(1024, 1024))
    assert (part.stop, frame.event, frame.fields["flux"]) == (32, "10001:3", 0)
    setup = describe_detector(part.shape, part.dtype, part.metadata, DetectorSettings()).setup
    assert "JUNGFRAU 1M frames are raw" in setup.unjudgeable


@pytest.mark.slow
def test_raw_agipd_planes_are_the_data_and_gain_channels(mock_run):
    with open_run([mock_run], InputSettings(sources=("SPB_DET_AGIPD1M-1",))) as run:
        planes = {
            name: codec.decode(image)[0, 0] for name, image in run.read_frame(0).channels.items()
        }
    assert planes == {"data": 7, "gain": 9}


def write_pulses(directory, module, pulse_ids):
    """Write train 5 of `module`, whose key `image.label` is 10 times the pulse id."""
    pulse_ids = np.array(pulse_ids, np.uint64)
    values = {"image.data": np.ones((len(pulse_ids), 8, 4), np.float32)}
    values |= {"image.pulseId": pulse_ids, "image.label": 10 * pulse_ids}
    path = directory / f"CORR-R0007-DET{module:02}-S00000.h5"
    write_euxfel_module(path, f"SPB_DET/DET/{module}CH0:xtdf", np.full(len(pulse_ids), 5), values)


def read_labels(directory, read_frames, path):
    return [frame.fields["label"] for frame in read_frames(directory, fields={"label": path})]


def test_detector_key_comes_from_a_module_that_has_the_frame(tmp_path, read_frames):
    write_pulses(tmp_path, 0, [8])
    write_pulses(tmp_path, 1, [0, 4, 12])
    assert read_labels(tmp_path, read_frames, "image.label") == [0, 40, 80, 120]


@pytest.mark.parametrize(
    ("pulse_ids", "expected"), [([0, 8, 12], [0, 80, 120]), ([4, 8, 12], [np.nan] * 3)]
)
def test_train_array_is_not_shifted_by_a_dropped_frame(pulse_ids, expected, tmp_path, read_frames):
    write_pulses(tmp_path, 0, pulse_ids)
    values = {"data.label": np.array([[0, 40, 80, 120]])}
    write_euxfel_module(tmp_path / "CORR-R0007-DA01-S00000.h5", "A/B/C:x", np.array([5]), values)
    actual = read_labels(tmp_path, read_frames, "A/B/C:x/data.label")
    assert actual == pytest.approx(expected, nan_ok=True)


def test_field_with_pulse_ids_is_matched_by_them(tmp_path, read_frames):
    write_pulses(tmp_path, 0, [0, 4, 12])
    values = {"data.label": np.array([40, 80, 120]), "data.pulseId": np.array([4, 8, 12])}
    write_euxfel_module(tmp_path / "CORR-R0007-DA01-S00000.h5", "A/B/C:x", np.full(3, 5), values)
    actual = read_labels(tmp_path, read_frames, "A/B/C:x/data.label")
    assert actual == pytest.approx([np.nan, 40, 120], nan_ok=True)


def test_raw_jungfrau_keeps_its_gain_stages(tmp_path, read_frames):
    codes = np.random.default_rng(0).choice(np.array([0, 1, 3], np.uint8), (1, 2, 8, 4))
    values = {"data.adc": np.full(codes.shape, 9000, np.uint16), "data.gain": codes}
    path, source = tmp_path / "RAW-R0007-JNGFR03-S00000.h5", "FXE_JF500K/DET/JNGFR03:daqOutput"
    write_euxfel_module(path, source, np.array([5]), values)
    np.testing.assert_array_equal(
        [codec.decode(f.channels["gain"]) for f in read_frames(tmp_path)], codes[0]
    )


def test_index_entries_beyond_the_data_are_reported(tmp_path):
    write_pulses(tmp_path, 0, [0, 4])
    with h5py.File(tmp_path / "CORR-R0007-DET00-S00000.h5", "a") as file:
        file["INDEX/SPB_DET/DET/0CH0:xtdf/image/count"][0] = 5
    with open_run([tmp_path], InputSettings()) as run:
        assert "lacks 3 entries" in run.missing_parts[0]
