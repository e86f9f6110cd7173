import struct
from dataclasses import replace

import h5py
import lz4.block
import numpy as np
import pytest

from hitfinder.codec import encode
from hitfinder.detector.context import Calibration, Context
from hitfinder.detector.setup import Panel
from hitfinder.frame import Encoding, Image
from tests.store.harness import DATA_PATH, SHAPE, WriterHarness, make_pixels


def encode_lz4_block(array):
    data = lz4.block.compress(array.tobytes(), store_size=False)
    return Image(SHAPE, array.dtype, Encoding.LZ4_BLOCK, data)


def encode_lz4_chunk(array):
    block = encode_lz4_block(array).data
    header = struct.pack(">QII", array.nbytes, array.nbytes, len(block))
    return Image(SHAPE, array.dtype, Encoding.LZ4, header + block)


@pytest.mark.parametrize("to_image", [Image.from_array, encode, encode_lz4_block, encode_lz4_chunk])
@pytest.mark.parametrize("dtype", ["u1", "u2", "i4", "f4", ">u2"])
def test_every_channel_is_stored_losslessly_and_compressed(harness, to_image, dtype):
    harness.write_frame({"low": to_image(make_pixels(1, dtype)), "high": encode(make_pixels(2))})
    with h5py.File(harness.close()[0]) as file:
        assert file[DATA_PATH].dtype == dtype
        np.testing.assert_array_equal(file[DATA_PATH][0], make_pixels(1))
        assert file[DATA_PATH].id.get_create_plist().get_nfilters() == 1
        np.testing.assert_array_equal(file["/entry_1/data_2/data"][0], make_pixels(2))
        assert file["/entry_1/data_2/data"].attrs["channel"] == "high"


def test_a_file_records_its_format_version(harness):
    harness.write_frame()
    with h5py.File(harness.close()[0]) as file:
        assert file.attrs["hitfinder_format"] == 1


def test_peaks_are_in_the_data_sets_that_crystfel_reads(harness):
    harness.write_frame(peak_count=3)
    harness.write_frame(peak_count=0)
    with h5py.File(harness.close()[0]) as file:
        results = file["/entry_1/result_1"]
        assert results["nPeaks"][:].tolist() == [3, 0]
        assert (results["peakXPosRaw"][0, 2], results["peakYPosRaw"][0, 2]) == (10, 20)
        assert results["peakTotalIntensity"].dtype == "f4"


def test_a_file_has_the_mask_of_its_last_frame(harness):
    harness.write_frame()
    context = Context(harness.setup, Calibration(100, bad_pixels=np.array([45], "i4")), 7)
    harness.target = replace(harness.target, context=context)
    harness.write_frame()
    with h5py.File(harness.close()[0]) as file:
        np.testing.assert_array_equal(file["/entry_1/data_1/mask"][:] != 0, context.build_mask())
        assert file["/entry_1/process_1/contexts/7/bad_pixels"][:].tolist() == [45]


def test_each_field_is_one_data_set_whatever_its_name(harness):
    harness.write_frame(fields={"delay": 1.5, "../x": "a\0b", "pulse": 2**60 + 1})
    harness.write_frame(fields={"pulse": 3})
    with h5py.File(harness.close()[0]) as file:
        assert set(file["/entry_1/fields"]) == {"delay", "%2E%2E%2Fx", "pulse"}
        assert file["/entry_1/fields/pulse"][:].tolist() == [2**60 + 1, 3]


@pytest.mark.parametrize(
    ("limits", "file_count"),
    [({"file_frames": 2}, 3), ({"file_mb": 1e-6}, 5), ({"file_age_s": 0}, 5)],
)
def test_files_rotate_at_each_limit(directory, limits, file_count):
    harness = WriterHarness(directory, **limits)
    harness.write_frames(5)
    assert len(harness.close()) == file_count


def test_each_series_has_a_file_with_its_sanitized_name(harness):
    for series in ("a", "../../b c", "a"):
        harness.write_frame(series=series)
    names = [path.name for path in harness.close()]
    assert names == ["frames_a_w0001_0001.cxi", "frames_b-c_w0001_0002.cxi"]


def test_a_reader_does_not_block_the_next_file(directory, harness):
    harness.write_frame()
    with h5py.File(harness.close()[0]) as open_file:
        second_harness = WriterHarness(directory)
        second_harness.write_frame()
        assert len(second_harness.close()) == 2
        assert len(open_file[DATA_PATH]) == 1


def test_a_file_from_another_run_is_not_overwritten(directory, harness):
    foreign_path = directory.path / "frames_s_w0001_0001.cxi"
    foreign_path.write_text("from another run")
    harness.write_frame()
    assert harness.close() == [foreign_path, directory.path / "frames_s_w0001_0002.cxi"]
    assert foreign_path.read_text() == "from another run"


def test_the_nxmx_entry_positions_each_panel_and_links_the_pixels(harness):
    panels = (
        Panel("a", (0, 24), (0, 40), (-20, 5)),
        Panel("b", (24, 48), (0, 40), (10, -5), fs=(0, -1), ss=(1, 0)),
    )
    setup = replace(harness.setup, panels=panels, beam_known=True, pixel_m=1e-4, distance_m=0.2)
    harness.target = replace(harness.target, context=Context(setup))
    harness.write_frame(fields={"photon_energy_ev": 12398.42})
    harness.write_frame(fields={"photon_energy_ev": 6199.21})
    with h5py.File(harness.close()[0]) as file:
        assert file["/entry/data/data"] == file[DATA_PATH]
        instrument = file["/entry/instrument"]
        assert instrument["beam/incident_wavelength"][:].tolist() == pytest.approx([1, 2])
        module = instrument["detector/module_0001"]
        assert [*module["data_origin"], *module["data_size"]] == [24, 0, 24, 40]
        fast_direction = module["fast_pixel_direction"].attrs
        assert fast_direction["vector"].tolist() == pytest.approx([0, -1, 0])
        assert fast_direction["offset"].tolist() == pytest.approx([1e-3, -5e-4, 0])
        assert file[fast_direction["depends_on"]][()] == 0.2
