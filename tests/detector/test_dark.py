import h5py
import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from hitfinder import codec
from hitfinder.cli.dark import command as dark_command
from hitfinder.detector.dark import measure_dark
from hitfinder.errors import InputError
from hitfinder.frame import Frame, Image
from hitfinder.sources.samples.files import write_euxfel_module
from tests.detector.raw_frames import GAIN_CODES, PEDESTALS, SHAPE, make_dark_frames, make_frame


def test_each_cell_and_stage_is_measured():
    frames = [
        frame
        for cell in (15, 2)
        for gain_code, pedestal in zip(GAIN_CODES, PEDESTALS, strict=True)
        for frame in make_dark_frames(pedestal + 10 * cell, gain_code, cell_id=cell)
    ]
    dark = measure_dark(frames, "jungfrau")
    assert dark.cells == (2, 15)
    assert dark.frame_counts.tolist() == [[40, 40, 40, 0]] * 2
    expected = np.add.outer([20, 150], PEDESTALS)
    assert dark.pedestal[:, :3].mean((2, 3)) == pytest.approx(expected, abs=0.5)
    assert dark.noise[:, :3].mean() == pytest.approx(8, abs=0.3)
    assert dark.bad_pixels.sum() == 0


@pytest.fixture
def dark_stack():
    return np.array([codec.decode(frame.image) for frame in make_dark_frames(3000)])


@pytest.mark.parametrize(
    "modify_values",
    [
        lambda values: 3000,
        lambda values: values + 900,
        lambda values: np.where(np.arange(len(values)) % 2, values, 3200),
        lambda values: values | 1 << 14,
    ],
    ids=["constant", "high_pedestal", "noisy", "stuck_in_another_stage"],
)
def test_faulty_pixel_is_marked_bad(modify_values, dark_stack):
    dark_stack[:, 2, 3] = modify_values(dark_stack[:, 2, 3])
    dark = measure_dark(map(make_frame, dark_stack), "jungfrau")
    assert np.argwhere(dark.bad_pixels).tolist() == [[2, 3]]


def test_lost_packets_do_not_count_as_noise(dark_stack):
    dark_stack[:5, 4:] = 0xFFFF
    dark = measure_dark(map(make_frame, dark_stack), "jungfrau")
    assert dark.bad_pixels.sum() == 0
    assert dark.noise[0, 0, 4:].mean() == pytest.approx(8, abs=0.5)


def test_too_few_frames_are_rejected():
    with pytest.raises(InputError, match="10 frames"):
        measure_dark(make_dark_frames(3000, count=9), "jungfrau")


def test_gain_channel_separates_the_stages():
    frames = []
    for gain_code, pedestal in zip(GAIN_CODES, PEDESTALS, strict=True):
        gain_image = Image.from_array(np.full(SHAPE, gain_code, np.uint8))
        frames += [
            Frame("1", "1", {"data": frame.image, "gain": gain_image})
            for frame in make_dark_frames(pedestal)
        ]
    pedestals = measure_dark(frames, "jungfrau").pedestal[0, :3].mean((1, 2))
    assert pedestals == pytest.approx(PEDESTALS, abs=0.5)


def test_several_stages_of_an_unnamed_detector_are_rejected():
    frames = [*make_dark_frames(3000), *make_dark_frames(14000, gain_code=1)]
    with pytest.raises(InputError, match="--detector"):
        measure_dark(frames, "plain")


def write_sequence_file(directory, module, sequence, pedestal):
    """Write one European XFEL file of `module`: 12 trains of one frame at `pedestal`."""
    values = {
        "image.data": np.full((12, *SHAPE), pedestal, np.float32),
        "image.pulseId": np.zeros(12, np.uint64),
    }
    path = directory / f"RAW-R0007-DET{module:02}-S{sequence:05}.h5"
    train_ids = np.arange(1, 13) + 12 * sequence
    write_euxfel_module(path, f"SPB_DET/DET/{module}CH0:xtdf", train_ids, values)


def test_dark_command_skips_defective_frames(tmp_path):
    run_directory, dark_path = tmp_path / "run", tmp_path / "dark.h5"
    run_directory.mkdir()
    write_sequence_file(run_directory, module=0, sequence=0, pedestal=900)  # module 1 lacks this
    write_sequence_file(run_directory, module=0, sequence=1, pedestal=100)
    write_sequence_file(run_directory, module=1, sequence=1, pedestal=100)
    app = typer.Typer()
    app.command()(dark_command)
    result = CliRunner().invoke(app, [str(run_directory), "-o", str(dark_path)])
    assert result.exit_code == 1
    assert "not used: frame 1:0" in result.stderr
    with h5py.File(dark_path) as file:
        assert file["frames"][()].tolist() == [[12]]
        assert np.unique(file["pedestal"]).tolist() == [100]
