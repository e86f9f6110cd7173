"""The frames that are timed: simulated, or the first of a user's run."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np

from hitfinder.codec import decode, encode
from hitfinder.config.detector import InputSettings
from hitfinder.errors import InputError
from hitfinder.frame import Encoding, Image
from hitfinder.sources import open_run
from hitfinder.store.paths import DATA_PATH
from hitfinder.transport.process import count_available_cores

__all__ = [
    "DISTINCT_FRAME_COUNT",
    "SimulatedWorkload",
    "iter_shuffled_indices",
    "read_first_frames",
    "read_images",
    "write_images",
]

# With fewer, the calibration would mistake the recurring spots for hot pixels.
DISTINCT_FRAME_COUNT = 100


@dataclass(frozen=True, slots=True)
class SimulatedWorkload:
    """The frame size, pixel type and share of crystals of a set of simulated frames."""

    megapixels: float = 4
    dtype: str = "uint16"
    crystal_share: float = 0.1

    def __str__(self) -> str:
        return f"{self.megapixels:g} Mpx, {self.crystal_share:.0%} crystals"

    def render_images(self) -> list[Image]:
        """Return compressed frames, of which exactly `crystal_share` have 30 to 300 spots."""
        from hitfinder.learn.simulate import Simulator, build_standard_experiment

        def create_simulator(share: float) -> Simulator:
            experiment = build_standard_experiment(self.megapixels, self.dtype, share)
            sample = replace(experiment.sample, spots=(30, 300))
            return Simulator(replace(experiment, sample=sample))

        blank_simulator, crystal_simulator = create_simulator(0), create_simulator(1)
        ranks = np.random.default_rng(0).permutation(DISTINCT_FRAME_COUNT)

        def render_image(index: int) -> Image:
            source = (
                crystal_simulator
                if ranks[index] < round(self.crystal_share * DISTINCT_FRAME_COUNT)
                else blank_simulator
            )
            return encode(source.simulate_shot(index).pixels)

        with ThreadPoolExecutor(min(count_available_cores(), 8)) as executor:
            return list(executor.map(render_image, range(DISTINCT_FRAME_COUNT)))


def read_first_frames(inputs: Sequence[Path], dataset: str | None) -> list[Image]:
    """Return up to 300 first frames at `dataset` in `inputs`, compressed as bitshuffle-LZ4.

    Raise InputError if the first file has fewer than DISTINCT_FRAME_COUNT.
    """
    with open_run(inputs, InputSettings(dataset)) as run:
        if not run.parts or run.parts[0].stop < DISTINCT_FRAME_COUNT:
            raise InputError(
                f"a benchmark needs a file of {DISTINCT_FRAME_COUNT} frames or more; "
                "omit the input to use simulated frames"
            )
        images = (
            run.read_frame(index).image
            for index in range(min(run.parts[0].stop, 3 * DISTINCT_FRAME_COUNT))
        )
        return [
            replace(image, data=bytes(image.data))
            if image.encoding is Encoding.BSLZ4
            else encode(decode(image))
            for image in images
        ]


def iter_shuffled_indices(distinct_count: int, frame_count: int) -> Iterator[int]:
    """Return `frame_count` indices from successive permutations of range(`distinct_count`).

    The order is random so that a strided calibration sample does not see only a few frames.
    """
    rng = np.random.default_rng(0)
    return islice(
        (int(index) for _ in count() for index in rng.permutation(distinct_count)), frame_count
    )


def write_images(path: Path, images: Sequence[Image], order: Iterable[int]) -> None:
    """Write a CXI file at `path` with `images[index]` for each index in `order`."""
    order, shape = list(order), images[0].shape
    with h5py.File(path, "w") as file:
        options = {"chunks": (1, *shape), **hdf5plugin.Bitshuffle(cname="lz4")}
        dataset = file.create_dataset(DATA_PATH, (len(order), *shape), images[0].dtype, **options)
        for slot, index in enumerate(order):
            dataset.id.write_direct_chunk((slot, 0, 0), images[index].data)


def read_images(path: str) -> list[Image]:
    """Return the compressed images in the file at `path`, which `write_images` wrote."""
    with h5py.File(path) as file:
        dataset = file[DATA_PATH]
        chunks = (dataset.id.read_direct_chunk((index, 0, 0))[1] for index in range(len(dataset)))
        return [Image(dataset.shape[1:], dataset.dtype, Encoding.BSLZ4, chunk) for chunk in chunks]
