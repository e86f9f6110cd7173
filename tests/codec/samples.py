"""Valid and corrupted compressed frames, encoded by the `bitshuffle` library."""

from dataclasses import replace

import bitshuffle
import lz4.block
import numpy as np
from hypothesis import strategies as st

from hitfinder.codec.framing import HEADER
from hitfinder.frame import Encoding, Image

TYPES = ["u1", "u2", "u4", "i2", "i4", "f4", "i8", "f8"]


@st.composite
def draw_compressed_frame(draw):
    """Return pixels and their image, of any size, block size and compressibility."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    dtype = np.dtype(draw(st.sampled_from(TYPES)))
    shape = rng.integers(1, draw(st.sampled_from([4, 30, 150])), 2)
    size = int(shape.prod())
    noise = np.frombuffer(rng.bytes(size * dtype.itemsize), dtype)
    match draw(st.sampled_from(["noise", "counts", "flagged", "repeating"])):
        case "noise":
            flat_pixels = noise
        case "counts":
            flat_pixels = rng.poisson(rng.choice([0, 0.01, 3, 100]), size).astype(dtype)
        case "flagged":
            flat_pixels = np.where(
                rng.random(size) < 0.004, noise, rng.poisson(1, size).astype(dtype)
            )
        case "repeating":
            flat_pixels = np.resize(noise[: rng.integers(1, 700)], size)
    pixels, block_elements = (
        flat_pixels.reshape(shape),
        draw(st.sampled_from([8, 72, 512, 2048, 4096, 65536])),
    )
    header = HEADER.pack(pixels.nbytes, block_elements * dtype.itemsize)
    data = header + bitshuffle.compress_lz4(pixels, block_elements).tobytes()
    return pixels, Image(pixels.shape, dtype, Encoding.BSLZ4, data)


def corrupt_image(image, rng):
    """Return `image` truncated, or with a byte deleted, a bit flipped or a run overwritten."""
    data, offset = bytearray(image.data), rng.integers(len(image.data))
    match rng.integers(5):
        case 0:
            del data[offset:]
        case 1:
            del data[offset]
        case 2:
            data[offset] ^= 1 << rng.integers(8)
        case _:
            length = len(data[offset : offset + rng.integers(1, 300)])
            data[offset : offset + length] = (
                rng.choice([0, 255, 15, 240], 1).astype("u1").tobytes() * length
            )
    return replace(image, data=bytes(data))


def decode_with_libraries(image):
    """Return the bytes that lz4 and bitshuffle decode from `image`, or None if they reject it."""
    data, item_size = image.data, image.dtype.itemsize
    size, block_size = HEADER.unpack_from(data)
    offset, parts, shuffled_size = HEADER.size, [], size - size % (8 * item_size)
    for start in range(0, shuffled_size, block_size or 8192):
        length = int.from_bytes(data[offset : offset + 4])
        decoded_size = min(block_size or 8192, shuffled_size - start)
        try:
            planes = lz4.block.decompress(data[offset + 4 : offset + 4 + length], decoded_size)
        except lz4.block.LZ4BlockError:
            return None
        parts.append(
            bitshuffle.bitunshuffle(
                np.frombuffer(planes, f"u{item_size}"), decoded_size // item_size
            )
        )
        offset += 4 + length
    return b"".join(parts) + data[offset : offset + size - shuffled_size]
