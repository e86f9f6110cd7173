import struct
import sys

import fabio
import numpy as np
import PIL.Image
import pytest

from hitfinder.config.detector import InputSettings
from hitfinder.errors import CorruptError, InputError
from hitfinder.sources import open_run
from hitfinder.sources.samples.files import WRITERS

PILATUS = """
# Detector: PILATUS3 6M, S/N 60-0119
# Pixel_size 172e-6 m x 172e-6 m
# Count_cutoff 1048500 counts
# Wavelength 0.96859 A
# Detector_distance 0.35100 m
# Beam_xy (12.61, 13.96) pixels
"""


def write_image(path, kind, data, header):
    image = fabio.factory(kind)
    image.data = data
    image.header.update(header)
    image.write(str(path))
    return path


def read_metadata(path):
    with open_run([path], InputSettings()) as run:
        return run.parts[0].metadata


def test_a_pilatus_header(tmp_path, frames):
    header = {
        "_array_data.header_convention": "PILATUS_1.2",
        "_array_data.header_contents": PILATUS,
    }
    actual = read_metadata(
        write_image(tmp_path / "a_1.cbf", "cbfimage", frames[0].astype("i4"), header)
    )
    assert (actual.detector, actual.beam_px, actual.saturation) == (
        "PILATUS3 6M",
        (12.61, 13.96),
        1048500,
    )
    assert (actual.pixel_m, actual.distance_m, actual.wavelength_a) == (172e-6, 0.351, 0.96859)


def test_an_smv_header_and_a_named_key(tmp_path, read_frames, frames):
    text = "{\nHEADER_BYTES=512;\nDIM=2;\nBYTE_ORDER=big_endian;\nTYPE=unsigned_short;\nSIZE1=24;\n"
    text += "SIZE2=32;\nPIXEL_SIZE=0.1;\nDISTANCE=200;\nWAVELENGTH=1.2;\nPHI=30.5;\n}\f"
    path = tmp_path / "a_001.img"
    path.write_bytes(text.encode().ljust(512) + frames[0].astype(">u2").tobytes())
    actual = read_metadata(path)
    assert (actual.pixel_m, actual.distance_m, actual.wavelength_a) == (1e-4, 0.2, 1.2)
    [frame] = read_frames(path, fields={"phi": "PHI"})
    assert frame.fields["distance_m"] == 0.2
    assert (frame.fields["phi"], bytes(frame.image.data)) == (30.5, frames[0].tobytes())


def test_a_marccd_header(tmp_path, read_frames, stack_pixels, frames):
    tags = {256: 24, 257: 32, 258: 16, 259: 1, 262: 1, 273: 4096, 278: 32, 279: frames[0].nbytes}
    tiff = struct.pack("<2sHIH", b"II", 42, 8, len(tags))
    tiff += b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = bytearray(3072)
    struct.pack_into("<3i", header, 640, 124_000, 11_500, 15_500)  # distance and beam centre
    struct.pack_into("<i", header, 772, 177_083)  # pixel size
    struct.pack_into("<i", header, 908, 130_376)  # wavelength
    path = tmp_path / "a_001.mccd"
    path.write_bytes(tiff.ljust(1024, b"\0") + header + frames[0].tobytes())
    actual = read_metadata(path)
    assert (
        actual.distance_m,
        actual.pixel_m,
        actual.wavelength_a,
        *actual.beam_px,
    ) == pytest.approx((0.124, 177.083e-6, 1.30376, 11.5, 15.5))
    np.testing.assert_array_equal(stack_pixels(read_frames(path)), frames[:1])


@pytest.mark.parametrize("kind", ["cbf", "smv", "edf", "tiff"])
@pytest.mark.parametrize("damaged_index", [0, 2])
def test_a_truncated_file_is_corrupt_and_the_rest_are_read(kind, damaged_index, tmp_path, frames):
    WRITERS[kind](frames, tmp_path)
    path = sorted(tmp_path.iterdir())[damaged_index]
    path.write_bytes(path.read_bytes()[:-400])
    with open_run([tmp_path], InputSettings()) as run:
        [part] = run.parts
        assert (part.series, len(run), run.read_frame(5).event) == ("shot", 6, "5")
        assert run.locate_frame(5)[0].get_file_position(5)[0].stem == "shot_00005"
        with pytest.raises(CorruptError, match=path.name):
            run.read_frame(damaged_index)


def test_a_file_of_several_frames(tmp_path, read_frames, stack_pixels, frames):
    image = fabio.edfimage.EdfImage(frames[0])
    image.append_frame(data=frames[1])
    image.write(str(tmp_path / "both.edf"))
    np.testing.assert_array_equal(stack_pixels(read_frames(tmp_path)), frames[:2])


def test_png_files_alone_are_frames(tmp_path, read_frames, stack_pixels, frames):
    PIL.Image.fromarray(frames[0].astype("u1")).convert("RGB").save(tmp_path / "1.png")
    np.testing.assert_array_equal(stack_pixels(read_frames(tmp_path)), frames[:1])


def test_png_files_beside_detector_data_are_ignored(tmp_path, write_hdf5, read_frames, frames):
    PIL.Image.fromarray(frames[0].astype("u1")).save(tmp_path / "1.png")
    write_hdf5("run.h5", {"data": frames})
    assert len(read_frames(tmp_path)) == 6


def test_an_absent_library_gives_the_install_command(tmp_path, read_frames, frames, monkeypatch):
    WRITERS["edf"](frames, tmp_path)
    monkeypatch.setitem(sys.modules, "fabio", None)
    with pytest.raises(InputError, match=r"pip install 'hitfinder\[formats\]'"):
        read_frames(tmp_path)
