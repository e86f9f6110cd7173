import gzip

import fabio
import numpy as np
import PIL.Image
import pytest
import tifffile


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bigtiff": True},
        {"byteorder": ">"},
        {"tile": (16, 16)},
        {"compression": "zlib", "predictor": True},
        {"imagej": True, "truncate": True},
        {"volumetric": True, "tile": (2, 16, 16)},
        {"planarconfig": "separate"},
    ],
)
def test_every_image_is_read(options, tmp_path, scan_run, frames):
    tifffile.imwrite(tmp_path / "run.tif", frames, photometric="minisblack", **options)
    assert scan_run(tmp_path) == (frames.tolist(), [])


def test_lzw_pages(tmp_path, scan_run, frames):
    first, *others = map(PIL.Image.fromarray, frames)
    first.save(tmp_path / "run.tif", save_all=True, append_images=others, compression="tiff_lzw")
    assert scan_run(tmp_path) == (frames.tolist(), [])


def test_a_gzipped_file(tmp_path, scan_run, frames):
    tifffile.imwrite(path := tmp_path / "run.tif", frames)
    (tmp_path / "run.tif.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert scan_run(tmp_path / "run.tif.gz") == (frames.tolist(), [])


def test_files_of_a_series_differ_in_pages_and_shape(tmp_path, read_frames, scan_run, frames):
    for number, stack in enumerate((frames[0], frames[1:], frames[0, :16])):
        tifffile.imwrite(tmp_path / f"run_{number}.tif", stack)
    assert scan_run(tmp_path) == ([*frames.tolist(), frames[0, :16].tolist()], [])
    assert [frame.event for frame in read_frames(tmp_path)] == list("0123456")


def test_an_edf_series_whose_first_file_has_one_frame(tmp_path, scan_run, frames):
    fabio.edfimage.EdfImage(frames[0]).write(str(tmp_path / "run_1.edf"))
    image = fabio.edfimage.EdfImage(frames[1])
    image.append_frame(data=frames[2])
    image.write(str(tmp_path / "run_2.edf"))
    assert scan_run(tmp_path) == (frames[:3].tolist(), [])


def test_a_thumbnail_is_not_a_frame(tmp_path, scan_run, frames):
    with tifffile.TiffWriter(tmp_path / "run.tif") as file:
        file.write(frames[0])
        file.write(frames[0, ::4, ::4], subfiletype=1)
    assert scan_run(tmp_path) == (frames[:1].tolist(), [])


@pytest.mark.parametrize("is_contiguous", [False, True])
def test_no_truncation_goes_unreported(is_contiguous, tmp_path, scan_run, frames):
    with tifffile.TiffWriter(path := tmp_path / "run.tif") as file:
        for frame in frames:
            file.write(frame, contiguous=is_contiguous)
    content = path.read_bytes()
    for size in np.random.default_rng(0).integers(2000, len(content) - 200, 25):
        path.write_bytes(content[:size])
        outcomes, missing = scan_run(path)
        assert missing or "corrupt" in outcomes
        assert all(row in ("corrupt", frames[index].tolist()) for index, row in enumerate(outcomes))
