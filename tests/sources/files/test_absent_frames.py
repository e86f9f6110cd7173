"""Frames that a file states but does not hold are named, and never returned as blanks."""

import h5py
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t

from hitfinder.config.detector import InputSettings
from hitfinder.sources import open_run
from hitfinder.sources.samples.files import WRITERS

DETECTOR_SPECIFIC = "/entry/instrument/detector/detectorSpecific"
ALL = slice(None)


@pytest.mark.parametrize("fill_value", [0, 7])
@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"chunks": (1, 32, 24)},
        {"chunks": (1, 8, 8)},
        {"chunks": (4, 32, 24)},
        {"chunks": (4, 32, 24), "compression": "gzip"},
    ],
)
def test_frames_after_an_early_stop_are_missing(storage, fill_value, tmp_path, scan_run, frames):
    with h5py.File(tmp_path / "run.h5", "w") as file:
        dataset = file.create_dataset("data", frames.shape, "u2", fillvalue=fill_value, **storage)
        dataset[:2] = frames[:2]
    outcomes, [missing] = scan_run(tmp_path / "run.h5")
    assert outcomes == frames[:2].tolist() + ["corrupt"] * 4
    assert missing.startswith("4 frame(s)")


def test_preallocated_chunks_do_not_count_as_written(tmp_path, scan_run, frames):
    properties = h5p.create(h5p.DATASET_CREATE)
    properties.set_alloc_time(h5d.ALLOC_TIME_EARLY)
    with h5py.File(tmp_path / "run.h5", "w") as file:
        dataset = file.create_dataset(
            "data", (6, 32, 24), "u2", chunks=(1, 32, 24), dcpl=properties
        )
        dataset[:5] = frames[:5]
    outcomes, missing = scan_run(tmp_path / "run.h5")
    assert (outcomes, len(missing)) == ([*frames[:5].tolist(), "corrupt"], 1)


def test_a_frame_with_an_unwritten_tile_has_a_defect(
    tmp_path, read_frames, stack_pixels, scan_run, frames
):
    with h5py.File(path := tmp_path / "run.h5", "w") as file:
        dataset = file.create_dataset("data", frames.shape, "u2", chunks=(1, 16, 24))
        dataset[:5], dataset[5, :16] = frames[:5], frames[5, :16]
    outcomes, missing = scan_run(path)
    assert (outcomes, len(missing)) == ([*frames[:5].tolist(), "defect"], 1)
    assert (stack_pixels(read_frames(path))[5, 16:] == 0xFFFE).all()


@pytest.mark.parametrize("chunks", [None, (1, 32, 24)])
def test_a_zero_frame_is_trusted_only_in_its_own_chunk(chunks, tmp_path, scan_run, frames):
    frames[2] = 0
    with h5py.File(tmp_path / "run.h5", "w") as file:
        file.create_dataset("data", data=frames, chunks=chunks)
    outcomes, missing = scan_run(tmp_path / "run.h5")
    assert (outcomes[2], missing) == (frames[2].tolist() if chunks else "defect", [])


def test_an_unwritten_mask_does_not_lose_its_frame(tmp_path, scan_run, frames):
    with h5py.File(tmp_path / "run.cxi", "w") as file:
        file["/entry_1/data_1/data"] = frames
        file.create_dataset("/entry_1/data_1/mask", frames.shape, "u2", chunks=(1, 32, 24))
    assert scan_run(tmp_path / "run.cxi") == (frames.tolist(), [])


@pytest.mark.parametrize(
    ("targets", "absent_outcomes"),
    [
        ((np.s_[0::2], np.s_[1::2]), {1: "corrupt", 3: "corrupt", 5: "corrupt"}),
        ((np.s_[[0, 1, 4]], np.s_[[2, 3, 5]]), {2: "corrupt", 3: "corrupt", 5: "corrupt"}),
        ((np.s_[:, :16], np.s_[:, 16:]), dict.fromkeys(range(6), "defect")),
        ((np.s_[:, :, 0::2], np.s_[:, :, 1::2]), dict.fromkeys(range(6), "defect")),
    ],
)
def test_any_mapping_of_an_absent_source(
    targets, absent_outcomes, tmp_path, write_hdf5, write_virtual, scan_run, frames
):
    mappings = []
    for name, target in zip(("a.h5", "b.h5"), targets, strict=True):
        write_hdf5(name, {"data": frames[target]})
        mappings.append((target, name, frames[target].shape, None))
    master = write_virtual("master.h5", frames.shape, mappings)
    assert scan_run(master) == (frames.tolist(), [])
    (tmp_path / "b.h5").unlink()
    outcomes, missing = scan_run(master)
    assert outcomes == [absent_outcomes.get(row, frames[row].tolist()) for row in range(6)]
    assert "b.h5 is missing" in missing[0]


@pytest.mark.parametrize("dtype", ["u2", "i4"])
@pytest.mark.parametrize("selection", [None, np.s_[:6]])
@pytest.mark.parametrize("stored_count", [4, 6])
def test_a_source_that_stops_early(
    stored_count, selection, dtype, tmp_path, write_virtual, scan_run, frames
):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", (stored_count, 32, 24), "u2", chunks=(1, 32, 24))[:4] = frames[
            :4
        ]
    mappings = [(ALL, "a.h5", frames.shape, selection)]
    outcomes, [missing] = scan_run(write_virtual("master.h5", frames.shape, mappings, dtype=dtype))
    assert outcomes[4:] == ["corrupt"] * 2
    assert all(row in ("corrupt", frames[index].tolist()) for index, row in enumerate(outcomes))
    assert missing.startswith("2 frame(s)")


def write_unlimited(path, mappings):
    """Write a virtual dataset from (file name, start, stride, block, is_source_unlimited)."""
    properties = h5p.create(h5p.DATASET_CREATE)

    def select_frames(start, stride, count, block):
        space = h5s.create_simple((block, 32, 24), (h5s.UNLIMITED, 32, 24))
        space.select_hyperslab((start, 0, 0), (count, 1, 1), (stride, 1, 1), (block, 32, 24))
        return space

    for name, start, stride, block, is_source_unlimited in mappings:
        source = select_frames(0, block, h5s.UNLIMITED if is_source_unlimited else 1, block)
        properties.set_virtual(
            select_frames(start, stride, h5s.UNLIMITED, block), name, b"data", source
        )
    with h5py.File(path, "w", libver="latest") as file:
        space = h5s.create_simple((0, 32, 24), (h5s.UNLIMITED, 32, 24))
        h5d.create(file.id, b"data", h5t.NATIVE_UINT16, space, dcpl=properties)
    return path


def test_an_unlimited_mapping_with_an_absent_source(tmp_path, write_hdf5, scan_run, frames):
    write_hdf5("a.h5", {"data": frames[0::2]})
    write_hdf5("b.h5", {"data": frames[1::2]})
    master = write_unlimited(
        tmp_path / "m.h5", [(b"a.h5", 0, 2, 1, True), (b"b.h5", 1, 2, 1, True)]
    )
    assert scan_run(tmp_path) == (frames.tolist(), [])
    (tmp_path / "a.h5").unlink()
    outcomes, missing = scan_run(master)
    assert (outcomes[0::2], outcomes[1::2]) == (["corrupt"] * 3, frames[1::2].tolist())
    assert "a.h5 is missing" in missing[0]


def test_a_gap_in_numbered_source_files(tmp_path, write_hdf5, scan_run, frames):
    for number in range(3):
        write_hdf5(f"part{number}.h5", {"data": frames[2 * number : 2 * number + 2]})
    master = write_unlimited(tmp_path / "m.h5", [(b"part%b.h5", 0, 2, 2, False)])
    assert scan_run(tmp_path) == (frames.tolist(), [])
    (tmp_path / "part1.h5").unlink()
    outcomes, missing = scan_run(master)
    assert outcomes == frames[:2].tolist()
    assert "part1.h5 is missing" in missing[0]


@pytest.mark.parametrize("kind", ["eiger", "nxmx"])
@pytest.mark.parametrize(
    ("header", "is_complete"),
    [
        ({"nimages": 3, "ntrigger": 2}, True),
        ({"nimages": 6, "ntrigger": 2}, False),
        ({"nimages": 9}, False),
        ({"nimages": 9, "nimages_written": 6}, True),
        ({"nimages": 9, "ntrigger": 6, "trigger_mode": "exte"}, True),
    ],
)
def test_a_master_is_checked_against_its_declared_frame_count(
    header, is_complete, kind, tmp_path, scan_run, frames
):
    master, _ = WRITERS[kind](frames, tmp_path)
    with h5py.File(master, "a") as file:
        file.create_group(DETECTOR_SPECIFIC).update(header)
    outcomes, missing = scan_run(master)
    assert (outcomes, not missing) == (frames.tolist(), is_complete)


def test_a_gap_between_a_masters_links(write_hdf5, scan_run, frames):
    links = {}
    for number in (1, 3):
        write_hdf5(f"{number}.h5", {"data": frames})
        links[f"/entry/data/data_{number:06}"] = h5py.ExternalLink(f"{number}.h5", "data")
    assert "between data_000001 and data_000003" in scan_run(write_hdf5("master.h5", links))[1][0]


def test_an_alias_of_the_first_data_file_does_not_hide_the_others(tmp_path, scan_run, frames):
    master, _ = WRITERS["eiger"](frames, tmp_path)
    with h5py.File(master, "a") as file:
        file["/entry/data/data"] = h5py.SoftLink("/entry/data/data_000001")
    assert scan_run(master) == (frames.tolist(), [])


def test_every_entry_of_a_cxi_file_is_read(write_hdf5, scan_run, frames):
    content = {"/entry_1/data_1/data": frames[:2], "/entry_2/data_1/data": frames[2:]}
    assert scan_run(write_hdf5("run.cxi", content)) == (frames.tolist(), [])


@pytest.mark.parametrize(
    ("kind", "name"),
    [("sacla-cheetah", "/tag-999/data"), ("sacla", "/run_1/detector_2d_1/tag_999")],
)
def test_a_sacla_shot_without_pixels_is_missing(kind, name, tmp_path, frames):
    path, _ = WRITERS[kind](frames, tmp_path)
    with h5py.File(path, "a") as file:
        del file[name]
    with open_run([path], InputSettings()) as run:
        assert len(run) == 5
        assert "999" in run.missing_parts[0]


@pytest.mark.parametrize("seed", range(20))
def test_random_mappings_never_return_the_fill_value(seed, tmp_path, write_virtual, scan_run):
    """Compared with HDF5's own reading, in which only absent pixels are zero."""
    generator = np.random.default_rng(seed)
    frames = generator.integers(1, 100, (8, 32, 24), dtype="u2")
    frame_step, row_step = generator.choice([1, 2, 4]), generator.choice([1, 2])
    mappings = []
    for first_frame, first_row in np.ndindex(frame_step, row_step):
        target, name = np.s_[first_frame::frame_step, first_row::row_step], f"{len(mappings)}.h5"
        part, offset = frames[target], int(generator.integers(3))
        shape = (offset + len(part), *part.shape[1:])
        mappings.append((target, name, shape, np.s_[offset:]))
        if len(mappings) == 1 or generator.random() < 0.8:
            written_count = generator.integers(1, 2 * len(part))
            with h5py.File(tmp_path / name, "w") as file:
                dataset = file.create_dataset("data", shape, "u2", chunks=(1, *shape[1:]))
                dataset[offset : offset + written_count] = part[:written_count]
    master = write_virtual("master.h5", frames.shape, mappings)
    with h5py.File(master) as file:
        expected = [
            frame.tolist() if frame.all() else "defect" if frame.any() else "corrupt"
            for frame in file["/entry/data/data"]
        ]
    outcomes, missing = scan_run(master)
    assert (outcomes, not missing) == (expected, expected == frames.tolist())
