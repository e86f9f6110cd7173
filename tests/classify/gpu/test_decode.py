from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hitfinder.classify.pixels.layout import TileLayout
from hitfinder.codec import decode, encode
from hitfinder.detector.context import Context
from hitfinder.detector.setup import Setup
from hitfinder.errors import CorruptError
from hitfinder.frame import Image
from tests.classify.gpu.emulator import GPUS, get_backend
from tests.codec.samples import corrupt_image, draw_compressed_frame

pytestmark = pytest.mark.parametrize("device", GPUS)


def decode_on_cpu(image):
    try:
        return "", decode(image).tobytes()
    except CorruptError as error:
        return str(error), bytes(image.decoded_bytes)


def decode_on_gpu(device, images):
    backend, size = get_backend(device), images[0].decoded_bytes
    backend.load_frames(images, TileLayout(Context(Setup(images[0].shape, images[0].dtype))))
    errors = backend.collect_decode_errors()
    return list(zip(errors, map(bytes, backend.pixels[:, :size].cpu().numpy()), strict=True))


@settings(max_examples=120)
@given(draw_compressed_frame(), st.integers(0, 2**32))
@pytest.mark.slow
def test_a_mixed_batch_decodes_as_on_the_cpu(device, sample, seed):
    (pixels, image), rng = sample, np.random.default_rng(seed)
    images = [image, Image.from_array(pixels), encode(pixels[::-1])]
    images += [corrupt_image(image, rng) for _ in range(5)]
    images = [images[n] for n in rng.permutation(len(images))]
    assert decode_on_gpu(device, images) == [decode_on_cpu(image) for image in images]


def test_matches_that_overlap_themselves_at_each_distance(device):
    rng = np.random.default_rng(0)
    # Eight pixels make a byte of a bit plane, so these planes repeat every `distance` bytes.
    rows = (rng.integers(0, 256, 8 * distance, "u1") for distance in range(1, 70))
    frames = [np.resize(row, (64, 125)) for row in rows]
    assert decode_on_gpu(device, list(map(encode, frames))) == [("", f.tobytes()) for f in frames]


@pytest.mark.slow
def test_more_blocks_than_warps(device):
    frames = np.random.default_rng(0).poisson(1, (5, 1030, 1027)).astype("u4")
    frames[:, ::7, 100] = 2**32 - 1
    images = [encode(frame) for frame in frames] * 2
    assert decode_on_gpu(device, images) == [("", frame.tobytes()) for frame in frames] * 2


def test_a_frame_of_another_shape_never_reaches_a_kernel(device):
    image = encode(np.ones((8, 16), "u2"))
    with pytest.raises(ValueError, match="the layout is for"):
        decode_on_gpu(device, [image, replace(image, shape=(16, 16))])
