from dataclasses import replace

import h5py
import hdf5plugin
import lz4.block
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hitfinder.codec import decode, encode
from hitfinder.codec.framing import HEADER
from hitfinder.errors import CorruptError
from hitfinder.frame import Encoding, Image
from tests.codec.samples import TYPES, corrupt_image, decode_with_libraries, draw_compressed_frame

PIXELS = np.random.default_rng(0).poisson(2, (70, 131)).astype("u2")


def decode_with_canaries(image):
    """Return the pixels of `image`, asserting that no byte around the output buffer changes."""
    memory = np.full(image.decoded_bytes + 2048, 0xA5, np.uint8)
    try:
        return decode(image, memory[1024:-1024])
    finally:
        assert {*memory[:1024], *memory[-1024:]} == {0xA5}


def make_single_block_image(block, size=16):
    data = HEADER.pack(size, size) + len(block).to_bytes(4) + bytes(block)
    return Image((1, size), np.dtype("u1"), Encoding.BSLZ4, data)


@settings(max_examples=400)
@given(draw_compressed_frame())
@pytest.mark.slow
def test_bitshuffle_output_round_trips(sample):
    pixels, image = sample
    actual = decode_with_canaries(image)
    assert (actual.shape, actual.dtype) == (pixels.shape, pixels.dtype)
    assert actual.tobytes() == pixels.tobytes()


@settings(max_examples=150)
@given(draw_compressed_frame(), st.integers(0, 2**32))
@pytest.mark.slow
def test_corrupted_data_is_rejected_or_decoded_as_by_the_libraries(sample, seed):
    rng = np.random.default_rng(seed)
    for image in (corrupt_image(sample[1], rng) for _ in range(10)):
        try:
            actual = decode_with_canaries(image)
        except CorruptError:
            continue
        # lz4 also rejects a match too near a block's end, which is harmless here.
        assert decode_with_libraries(image) in (actual.tobytes(), None)


@pytest.mark.parametrize(
    "block",
    [
        [],
        [0x10, 7],  # too few output bytes
        [0xF0, 2, *range(17)],  # too many output bytes
        [0xF0, 1, 7],  # literals beyond the block
        [0xF0, 255, 255],  # an unterminated literal length
        [0x1F, 7, 1, 0, 255],  # an unterminated match length
        [0x16, 7, 0, 0, 0x50, *range(5)],  # a match at distance 0
        [0x16, 7, 2, 0, 0x50, *range(5)],  # a match before the start
        [0x1F, 7, 1, 0, 200, 0x50, *range(5)],  # a match beyond the end
        [0x1B, 7, 1, 0],  # no closing literals
    ],
)
def test_invalid_lz4_block_is_rejected(block):
    with pytest.raises(CorruptError):
        decode_with_canaries(make_single_block_image(block))


def test_literals_and_a_match_are_decoded():
    image = make_single_block_image([0x16, 255, 1, 0, 0x50, *[255] * 5])
    assert decode_with_canaries(image).tolist() == [[255] * 16]


def test_every_truncation_is_rejected():
    image = encode(PIXELS[:9, :77])
    for size in range(len(image.data)):
        with pytest.raises(CorruptError):
            decode_with_canaries(replace(image, data=image.data[:size]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": (70, 130)}, "holds 18340 bytes, not 18200"),
        ({"shape": (0, 5)}, "outside 1 to"),
        ({"shape": (2**20, 2**20)}, "outside 1 to"),
        ({"shape": (8000, 8000)}, "cannot hold"),
        ({"encoding": Encoding.RAW}, "cannot hold"),
        ({"data": HEADER.pack(PIXELS.nbytes, 100) + bytes(999)}, "not a multiple of 16"),
    ],
)
def test_inconsistent_image_is_rejected(change, message):
    with pytest.raises(CorruptError, match=message):
        decode(replace(encode(PIXELS), **change))


@pytest.mark.parametrize("dtype", TYPES)
def test_an_encoded_frame_is_a_chunk_that_hdf5_reads(tmp_path, dtype):
    pixels = PIXELS.astype(dtype)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        options = {"chunks": pixels.shape, **hdf5plugin.Bitshuffle()}
        frames = file.create_dataset("a", pixels.shape, dtype, **options)
        frames.id.write_direct_chunk((0, 0), encode(pixels).data)
        np.testing.assert_array_equal(frames[:], pixels)


@pytest.fixture(params=[(0, 3), (1000, 3), (0, 2**16), (1000, 2**16)])  # 2**16 is incompressible
def lz4_chunk(request, tmp_path):
    """Pixels and their image from HDF5's LZ4 filter, for a block size and a value limit."""
    block_size, value_limit = request.param
    pixels = np.random.default_rng(0).integers(value_limit, size=PIXELS.shape, dtype="u2")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        options = {"chunks": pixels.shape, **hdf5plugin.LZ4(block_size)}
        _, data = file.create_dataset("a", data=pixels, **options).id.read_direct_chunk((0, 0))
    return pixels, Image(pixels.shape, pixels.dtype, Encoding.LZ4, data)


def test_lz4_chunk_is_decoded(lz4_chunk):
    pixels, image = lz4_chunk
    np.testing.assert_array_equal(decode_with_canaries(image), pixels)


def test_truncated_lz4_chunk_is_rejected(lz4_chunk):
    _, image = lz4_chunk
    with pytest.raises(CorruptError):
        decode_with_canaries(replace(image, data=image.data[:-1]))


def make_bare_lz4_image(shape):
    data = lz4.block.compress(PIXELS, store_size=False)
    return Image(shape, PIXELS.dtype, Encoding.LZ4_BLOCK, data)


def test_bare_lz4_block_is_decoded():
    np.testing.assert_array_equal(decode(make_bare_lz4_image(PIXELS.shape)), PIXELS)


def test_bare_lz4_block_of_another_size_is_rejected():
    with pytest.raises(CorruptError, match="holds 18340 bytes"):
        decode(make_bare_lz4_image((71, 131)))
