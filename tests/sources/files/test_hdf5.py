import weakref

import h5py
import numpy as np
import pytest

from hitfinder import codec
from hitfinder.config.detector import DetectorSettings, InputSettings
from hitfinder.errors import CorruptError, InputError
from hitfinder.frame import Encoding
from hitfinder.sources import open_run
from hitfinder.sources.samples.files import WRITERS

PANEL = (
    "p/min_fs=0\np/max_fs=23\np/min_ss=0\np/max_ss=31\np/fs=x\np/ss=y\np/corner_x=0\np/corner_y=0\n"
)


def open_inputs(*paths, geometry=None, **settings):
    return open_run(paths, InputSettings(**settings), DetectorSettings(geometry=geometry))


def test_the_only_stack_is_found_beside_masks_and_tables(
    write_hdf5, read_frames, stack_pixels, frames
):
    content = {"a/b/images": frames, "a/mask": frames > 3, "sum": frames[0], "x": np.ones((6, 3))}
    np.testing.assert_array_equal(stack_pixels(read_frames(write_hdf5("run.h5", content))), frames)


@pytest.fixture
def two_stacks(write_hdf5, frames):
    return write_hdf5("run.h5", {"front": frames, "back": frames[:2]})


def test_several_stacks_are_listed(two_stacks, read_frames):
    with pytest.raises(InputError, match=r"--dataset from /back \(2 x 32 x 24\), /front \(6"):
        read_frames(two_stacks)


def test_an_absent_dataset_is_refused_with_the_choices(two_stacks, read_frames):
    with pytest.raises(InputError, match="no dataset /side; choose with --dataset"):
        read_frames(two_stacks, dataset="side")


def test_dataset_selects_one_of_several_stacks(two_stacks, read_frames, stack_pixels, frames):
    np.testing.assert_array_equal(stack_pixels(read_frames(two_stacks, dataset="back")), frames[:2])


@pytest.mark.parametrize(
    ("name", "message_pattern"),
    [
        ("absent.h5", "does not exist"),
        ("text.h5", "not an HDF5 file"),
        ("cut.h5", "damaged"),
        ("filter.h5", "filter 45678"),
        ("huge.h5", "the limits are"),
        ("empty.h5", "no frames"),
    ],
)
def test_an_unreadable_file_is_named_in_a_one_line_error(
    name, message_pattern, tmp_path, write_hdf5, read_frames, frames
):
    (tmp_path / "text.h5").write_text("frames")
    truncated = write_hdf5("cut.h5", {"data": frames})
    truncated.write_bytes(truncated.read_bytes()[:3000])
    with h5py.File(tmp_path / "filter.h5", "w") as file:
        file.create_dataset(
            "data", frames.shape, "u2", compression=45678, allow_unknown_filter=True
        )
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("data", (1, 10**6, 10**6), "u2", chunks=(1, 64, 64))
    write_hdf5("empty.h5", {"x": 1})
    with pytest.raises(InputError, match=message_pattern) as error_info:
        read_frames(tmp_path / name)
    assert name in str(error_info.value)
    assert "\n" not in str(error_info.value)


@pytest.mark.parametrize("dtype", ["<u2", ">i4", "f4"])
@pytest.mark.parametrize("chunks", [None, (1, 32, 24), (4, 10, 10)])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_any_storage_gives_the_same_pixels(
    dtype, chunks, compression, tmp_path, stack_pixels, frames
):
    with h5py.File(tmp_path / "run.h5", "w") as file:
        file.create_dataset(
            "data", dtype=dtype, data=frames, chunks=chunks, compression=compression
        )
    order = [5, 0, 1, 4, 3]
    with open_inputs(tmp_path / "run.h5") as run:
        np.testing.assert_array_equal(stack_pixels(map(run.read_frame, order)), frames[order])


def test_declared_axes_stack_modules(write_hdf5, read_frames, stack_pixels, frames):
    path = write_hdf5("run.h5", {"data": frames.reshape(6, 2, 16, 24).transpose(1, 3, 2, 0)})
    actual = read_frames(path, dataset="data", axes=("module", "fs", "ss", "frame"))
    np.testing.assert_array_equal(stack_pixels(actual), frames)


def test_too_few_declared_axes_are_refused(write_hdf5, read_frames, frames):
    path = write_hdf5("run.h5", {"data": frames.reshape(6, 2, 16, 24)})
    with pytest.raises(InputError, match="has 4 axes"):
        read_frames(path, dataset="data", axes=("frame", "ss", "fs"))


def test_a_frame_that_was_never_written_is_not_a_blank(tmp_path, frames):
    with h5py.File(tmp_path / "run.h5", "w") as file:
        file.create_dataset("data", frames.shape, "u2", chunks=(1, 32, 24))[:2] = frames[:2]
    with (
        open_inputs(tmp_path / "run.h5") as run,
        pytest.raises(CorruptError, match="never written"),
    ):
        run.read_frame(2)


def test_a_master_is_read_despite_a_missing_data_file(tmp_path, stack_pixels, frames):
    master, _ = WRITERS["eiger"](frames, tmp_path)
    (tmp_path / "run_data_000001.h5").unlink()
    with open_inputs(master) as run:
        assert run.missing_parts == [f"{tmp_path / 'run_data_000001.h5'} is missing"]
        actual = [run.read_frame(index) for index in range(len(run))]
    np.testing.assert_array_equal(stack_pixels(actual), frames[3:])
    assert (actual[0].event, actual[0].image.encoding) == ("3", Encoding.BSLZ4)


def test_an_absent_virtual_source_is_missing_not_blank(tmp_path, stack_pixels, frames):
    master, _ = WRITERS["nxmx"](frames, tmp_path)
    (tmp_path / "run_data_000001.h5").unlink()
    with open_inputs(master) as run:
        assert "run_data_000001.h5 is missing" in run.missing_parts[0]
        np.testing.assert_array_equal(stack_pixels([run.read_frame(3)]), frames[3:4])
        with pytest.raises(CorruptError, match="source of frame 0"):
            run.read_frame(0)


def test_a_master_without_any_source_is_refused(tmp_path, frames):
    master, _ = WRITERS["nxmx"](frames, tmp_path)
    for path in tmp_path.glob("run_data_*.h5"):
        path.unlink()
    with pytest.raises(InputError, match=r"no frame .* is missing"):
        open_inputs(master)


def test_an_absent_virtual_module_is_masked(
    tmp_path, write_hdf5, read_frames, stack_pixels, frames
):
    layout = h5py.VirtualLayout((6, 2, 16, 24), "f4")
    for module in range(2):
        layout[:, module] = h5py.VirtualSource(f"m{module}.h5", "data", (6, 16, 24))
    write_hdf5("m1.h5", {"data": frames[:, 16:].astype("f4")})
    with h5py.File(tmp_path / "run.cxi", "w") as file:
        file.create_virtual_dataset("/entry_1/data_1/data", layout, fillvalue=0)
    actual = stack_pixels(read_frames(tmp_path / "run.cxi"))
    assert np.isnan(actual[:, :16]).all()
    np.testing.assert_array_equal(actual[:, 16:], frames[:, 16:])


def test_nxmx_thresholds_mask_and_header(write_hdf5, frames):
    mask = np.zeros((32, 24), np.uint32)
    mask[0, :2] = 1, 1 << 31  # the second is only interpolated
    detector = {"threshold_2_channel/pixel_mask": mask, "distance": 120.0, "x_pixel_size": 75e-6}
    content = {f"/entry/instrument/detector/{key}": value for key, value in detector.items()}
    content["/entry/data/data"] = frames.reshape(3, 2, 32, 24)
    content["/entry/data/channel"] = ["threshold_1", "threshold_2"]
    with h5py.File(path := write_hdf5("run_master.h5", content), "a") as file:
        file["/entry/instrument/detector/distance"].attrs["units"] = "mm"
    with open_inputs(path, channel="threshold_2") as run:
        frame, metadata = run.read_frame(1), run.parts[0].metadata
    assert list(frame.channels) == ["threshold_2", "threshold_1"]
    np.testing.assert_array_equal(codec.decode(frame.image), frames[3])
    assert (np.argwhere(metadata.mask).tolist(), metadata.distance_m) == ([[0, 0]], 0.12)


@pytest.mark.parametrize("good_value", [0, 1])
def test_the_polarity_of_a_fixed_mask_is_inferred(good_value, write_hdf5, frames):
    mask = np.full(frames.shape[1:], good_value, "u1")
    mask[3, 4] = 1 - good_value
    with open_inputs(write_hdf5("fixed.h5", {"data": frames, "mask": mask})) as run:
        assert np.argwhere(run.parts[0].metadata.mask).tolist() == [[3, 4]]


@pytest.mark.parametrize("good_value", [0, 1])
def test_the_polarity_of_per_frame_masks_is_inferred(good_value, write_hdf5, read_frames, frames):
    mask = np.full(frames.shape[1:], good_value, "u1")
    mask[3, 4] = 1 - good_value
    frame = read_frames(write_hdf5("each.h5", {"data": frames, "mask": [mask] * 6}))[2]
    assert np.argwhere(codec.decode(frame.channels["mask"])).tolist() == [[3, 4]]


def test_an_ambiguous_plain_mask_needs_mask_good(write_hdf5, frames):
    mask = np.zeros(frames.shape[1:], "u1")
    mask[:10] = 1
    path = write_hdf5("run.h5", {"data": frames, "mask": mask})
    with open_inputs(path) as run, pytest.raises(InputError, match="--mask-good"):
        _ = run.parts[0].metadata
    with open_run([path], InputSettings(), DetectorSettings(mask_good=1)) as run:
        np.testing.assert_array_equal(run.parts[0].metadata.mask, mask == 0)


def test_a_missing_value_in_an_integer_field_leaves_the_others_exact(
    write_hdf5, read_frames, frames
):
    path = write_hdf5("run.h5", {"data": frames[:2], "stamp": [2**60 + 1, -1]})
    with h5py.File(path, "a") as file:
        file["stamp"].attrs["missing_value"] = -1
    first, second = (
        frame.fields["stamp"] for frame in read_frames(path, fields={"stamp": "stamp"})
    )
    assert (first, np.isnan(second)) == (2**60 + 1, True)


def test_a_run_does_not_hold_the_mask_of_every_file(tmp_path, frames):
    for number in range(5):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file["/data/data"], file["/data/mask"] = frames, np.ones(frames.shape[1:], "u1")
    with open_run([tmp_path], InputSettings()) as run:
        masks = [weakref.ref(part.metadata.mask) for part in run.parts]
        assert [mask() is not None for mask in masks] == [False] * 4 + [True]


def test_cheetah_masks_and_the_geometrys_paths(tmp_path, write_hdf5, frames):
    bits = np.zeros(frames.shape, np.uint16)
    bits[2, 0, :2] = 2, 4  # saturated, which may be a spot; hot
    content = {"/entry_1/data_1/data": frames, "/entry_1/data_1/mask": bits, "/z": np.arange(6.0)}
    path = write_hdf5(
        "run.cxi", content | {"/LCLS/photon_energy_eV": [9000.0] * 6, "/pump": list("ababab")}
    )
    (geometry := tmp_path / "a.geom").write_text("clen = /z\ncoffset = 0.1\n" + PANEL)
    with open_inputs(path, geometry=geometry, fields={"group": "/pump"}) as run:
        frame = run.read_frame(2)
        assert run.parts[0].metadata.wavelength_a == pytest.approx(1.3776, abs=1e-4)
    assert np.argwhere(codec.decode(frame.channels["mask"])).tolist() == [[0, 1]]
    expected = {"photon_energy_ev": 9000, "distance_m": pytest.approx(0.102), "group": "a"}
    assert frame.fields == expected


def test_an_absent_field_is_refused(write_hdf5, frames):
    path = write_hdf5("run.cxi", {"/entry_1/data_1/data": frames})
    with pytest.raises(InputError, match="no value for each frame at /probe"):
        open_inputs(path, fields={"group": "/probe"})


def test_a_geometry_with_a_module_axis_and_a_mask_in_the_data(
    tmp_path, write_hdf5, stack_pixels, frames
):
    bits = np.zeros((6, 2, 16, 24), np.uint32)
    bits[4, 1, 3, :3] = 1, 2, 1 << 20
    path = write_hdf5("run.cxi", {"/x/frames": frames.reshape(bits.shape), "/x/bits": bits})
    text = "data=/x/frames\nmask=/x/bits\nmask_bad=0xfffe\ndim0=%\ndim2=ss\ndim3=fs\n"
    for k in range(2):
        text += (PANEL.replace("31", "15") + f"p/dim1={k}\n").replace("p/", f"p{k}/")
    (geometry := tmp_path / "a.geom").write_text(text)
    with open_inputs(path, geometry=geometry) as run:
        frame = run.read_frame(4)
    np.testing.assert_array_equal(stack_pixels([frame]), frames[4:5])
    assert np.argwhere(codec.decode(frame.channels["mask"])).tolist() == [[19, 1]]


def test_panels_in_separate_datasets_are_stacked(
    tmp_path, write_hdf5, read_frames, stack_pixels, frames
):
    content = {f"/{k}/{side}": frames[k + n] for k in (0, 2) for n, side in enumerate("ab")}
    text = "".join((PANEL + f"p/data=/%/{side}\n").replace("p/", f"{side}/") for side in "ab")
    (geometry := tmp_path / "a.geom").write_text(text)
    actual = read_frames(write_hdf5("run.h5", content), geometry=geometry)
    np.testing.assert_array_equal(stack_pixels(actual), frames[:4].reshape(2, 64, 24))


def test_swissfel_keeps_module_positions_and_rejects_incomplete_frames(write_hdf5):
    raw = np.ones((2, 512, 1024), np.uint16)
    content = {"data": raw, "module_map": [[-1, 0]] * 2, "is_good_frame": [[1], [0]]}
    content |= {"pulse_id": [[2**34], [2**34 + 1]], "daq_rec": [[1], [1]]}
    with open_inputs(
        write_hdf5("a.h5", {f"/data/JF07T02V01/{k}": v for k, v in content.items()})
    ) as run:
        frame = run.read_frame(0)
        with pytest.raises(CorruptError, match="incomplete"):
            run.read_frame(1)
    assert codec.decode(frame.image)[[511, 512], 0].tolist() == [0xFFFE, 1]
    assert (frame.event, frame.fields["high_gain"]) == (str(2**34), 1)


def test_converted_swissfel_files_give_their_unit_and_mask(write_hdf5, frames):
    content = {"data": frames, "meta/conversion_factor": 0.5, "meta/pixel_mask": frames[0] > 7}
    with open_inputs(
        write_hdf5("a.h5", {f"/data/JF07T02V01/{k}": v for k, v in content.items()})
    ) as run:
        metadata = run.parts[0].metadata
    assert (metadata.raw, metadata.kev_per_unit) == (False, 0.5)
    np.testing.assert_array_equal(metadata.mask, frames[0] <= 7)


def test_sacla_shots_keep_their_tags_and_energies(tmp_path, read_frames, frames):
    frame = read_frames(WRITERS["sacla-cheetah"](frames, tmp_path)[0])[2]
    assert (frame.event, frame.fields) == ("tag-1000", {"photon_energy_ev": 8000})


def test_cxidb_76_numbers_across_groups_and_masks_between_tiles(tmp_path, frames):
    path, _ = WRITERS["cxidb-76"](frames, tmp_path)
    with h5py.File(path, "a") as file:
        file["/metadata/ACTIVE_AREAS"] = [0, 0, 10, 24, 20, 4, 32, 24]
    with open_inputs(path) as run:
        assert run.read_frame(4).event == "4"
        [part] = run.parts
        assert (part.metadata.beam_px, part.metadata.distance_m) == (pytest.approx((20, 30)), 0.12)
        assert (~part.metadata.mask).sum() == 8 * 22 + 10 * 18


def test_public_files_load_or_name_their_absent_data(test_data):
    masters = {"Therm_6_2.nxs", "dectris_eiger_master.h5", "example_1_master.h5"}
    for path in (test_data / "files").iterdir():
        if path.name in masters:
            with pytest.raises(InputError, match=r"_000001\.h5 is missing"):
                open_inputs(path)
        elif path.suffix != ".stream":
            with open_inputs(path) as run, h5py.File(path) as file:
                stack = file.get("/entry/data/data") or file["/entry_1/data_1/data"][()][None]
                np.testing.assert_array_equal(
                    codec.decode(run.read_frame(len(run) - 1).image), stack[-1]
                )
