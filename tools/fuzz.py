"""Feed mutated messages and files to hitfinder's parsers.

A case passes if it is parsed, or rejected with one of hitfinder's own errors, within the time and
memory limits. A failure prints the seed that reproduces it.

    python tools/fuzz.py --cases 100000 [--target karabo] [--seed 0]
"""

import argparse
import faulthandler
import random
import re
import resource
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import cbor2
import numpy as np

from hitfinder import codec
from hitfinder.config.detector import DetectorSettings, InputSettings
from hitfinder.detector import describe_detector
from hitfinder.detector.geometry_parser import read_geometry
from hitfinder.detector.prepare import prepare_frame
from hitfinder.detector.setup import Metadata
from hitfinder.detector.slab import compute_slab_shape
from hitfinder.errors import CorruptError, InputError
from hitfinder.frame import Frame
from hitfinder.serialization import serialize
from hitfinder.sources import PROTOCOLS, create_protocol
from hitfinder.sources.events import SeriesEnd, SeriesStart
from hitfinder.sources.files.inputs import expand_inputs

Message = list[bytes]

MAX_MEMORY_BYTES = 3 * 2**30
CASE_TIMEOUT_S = 20
EDGE_CASE_VALUES = [
    b"0",
    b"-1",
    b"1",
    b"255",
    b"65536",
    b"2147483648",
    b"18446744073709551616",
    b"1e308",
]
EDGE_CASE_VALUES += [
    b"1.5",
    b"null",
    b"true",
    b"[]",
    b"{}",
    b'""',
    b"NaN",
    b"9" * 5000,
    b"[" * 5000,
]
EDGE_CASE_BYTES = [
    b"\0",
    b"\xff",
    b"\x7f",
    b"\x80",
    b"\xff" * 8,
    b"\x9f",
    b"\xbf",
    b"\xc0",
    b"\xc3",
    b"\xf6",
]
EDGE_CASE_BYTES += [
    b"\xdd\x7f\xff\xff\xff",
    b"\x5b" + b"\x7f" * 8,
    b"\x81" * 300,
    b"\x91" * 3000,
    b"\x90",
]
FIELDS = {"delay": "user_data/delay", "laser": "laser"}

GEOMETRY_TEXT = """\
clen = 100 mm
photon_energy = /energy keV
res = 5000
adu_per_photon = 1
dim0 = %
dim2 = ss
dim3 = fs
flag_lessthan = -1
mask_edge_pixels = 1
mask_good = 0x1
bad_a/min_x = -2
bad_a/max_x = 2
bad_a/min_y = -2
bad_a/max_y = 2
bad_b/min_fs = 1
bad_b/max_fs = 2
bad_b/min_ss = 1
bad_b/max_ss = 2
bad_b/panel = p1
""" + "".join(
    f"p{k}/dim1 = {k}\np{k}/min_fs = 0\np{k}/max_fs = 23\np{k}/min_ss = 0\np{k}/max_ss = 7\n"
    f"p{k}/fs = +0.01x -1y\np{k}/ss = x\np{k}/corner_x = {9 * k}.5\np{k}/corner_y = -3\n"
    for k in range(2)
)
LIST_TEXT = '# hits\nrun 1.cxi //12\n"run2.h5" tag-123//\n~/run3.cxi\nshot_001.cbf //\n'


def mutate_bytes(data: bytes, rng: random.Random) -> bytes:
    """Return `data` with one random truncation, deletion, insertion or replacement."""
    offset = rng.randrange(min(len(data), rng.choice((64, 400, len(data)))) + 1)
    match rng.randrange(8):
        case 0:
            return data[:offset]
        case 1:
            return data[:offset] + data[offset + rng.randint(1, 16) :]
        case 2:
            return data[:offset] + rng.choice(EDGE_CASE_BYTES) + data[offset:]
        case 3:
            patch = rng.choice(EDGE_CASE_BYTES)
            return data[:offset] + patch + data[offset + len(patch) :]
        case 4 | 5 if values := list(re.finditer(rb'-?\d[\d.]*|(?<=: )"[^"]*"', data[:4000])):
            start, end = rng.choice(values).span()
            return data[:start] + rng.choice(EDGE_CASE_VALUES) + data[end:]
    return data[:offset] + rng.randbytes(1) + data[offset + 1 :]


def mutate_parts(message: Message, rng: random.Random) -> Message:
    """Return a copy of `message` with parts deleted, duplicated or mutated at random."""
    parts = list(message)
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        index = rng.randrange(len(parts))
        match rng.randrange(20):
            case 0 if len(parts) > 1:
                del parts[index]
            case 1:
                parts.insert(rng.randrange(len(parts)), parts[index])
            case _:
                parts[index] = mutate_bytes(parts[index], rng)
    return parts


@cache
def make_valid_messages(protocol_name: str) -> list[Message]:
    """Return the messages of a short, valid series in the protocol `protocol_name`."""
    pixels = np.random.default_rng(0).poisson(3, (16, 24)).astype(np.uint16)
    if protocol_name == "simplon":
        image = {"type": "image", "run": 7, "dtype": "uint16", "timestamp": 5}
        image["compressed_data"] = bytes(codec.encode(pixels).data[12:])
        start = b"c" + cbor2.dumps({"type": "start", "run_number": 7, "shape": "2x8x24"})
        return [[start], [b"m" + cbor2.dumps(image)], [b"c" + cbor2.dumps({"type": "stop"})]]
    metadata = Metadata("JUNGFRAU", pixels > 6, beam_px=(3, 4), pixel_m=1e-4, modules=(2,))
    channels = {"data": codec.encode(pixels), "mask": codec.encode((pixels > 5).view(np.uint8))}
    frames = [
        Frame("7", str(k), channels, {"train_id": 9, "pulse_id": k, "cell_id": k, "delay": 0.5})
        for k in range(2)
    ]
    events = [SeriesStart("7", metadata, 2), *frames, SeriesEnd("7")]
    sender_settings = [InputSettings()]
    if protocol_name == "karabo":
        modules = tuple(f"X_AGIPD1M/DET/{k}CH0:xtdf" for k in (0, 3))
        sender_settings.append(InputSettings(axes=("module", "fs", "ss", "frame"), sources=modules))
    return [
        parts
        for settings in sender_settings
        for _, parts, _ in create_protocol(protocol_name, settings).encode_events(events)
    ]


def run_stream_case(protocol_name: str, rng: random.Random, directory: Path) -> None:
    """Decode one mutated message of `protocol_name`, and process its events as `live` would."""
    decoder = create_protocol(
        "lclstreamer" if protocol_name == "simplon" else protocol_name, InputSettings(fields=FIELDS)
    )
    valid_messages = make_valid_messages(protocol_name)
    messages = [valid_messages[0], mutate_parts(rng.choice(valid_messages), rng)][
        rng.randrange(2) :
    ]
    if assembler := decoder.create_assembler(2):
        messages = [
            *(message for parts in messages for message in assembler.add(parts)),
            *assembler.flush(),
        ]
    metadata = None
    for parts in messages:
        for event in decoder.decode(parts):
            if isinstance(event, SeriesStart):
                metadata = event.metadata
                serialize(event)
            elif isinstance(event, Frame):
                serialize((event.series, event.event, dict(event.fields)))
                image = event.image
                setup = describe_detector(
                    image.shape, image.dtype, metadata, DetectorSettings()
                ).setup
                codec.decode(prepare_frame(event, setup).image)


def run_geometry_case(rng: random.Random, directory: Path) -> None:
    """Write a mutated geometry file to `directory`, and parse it."""
    lines = mutate_parts([line.encode() for line in GEOMETRY_TEXT.splitlines()], rng)
    (path := directory / "case.geom").write_bytes(b"\n".join(lines))
    with suppress(InputError):  # the geometry may no longer match this frame shape
        describe_detector(
            (16, 24), np.dtype("u2"), None, DetectorSettings(geometry=path)
        ).format_geometry("/data", "/peaks", None, {})
    compute_slab_shape(read_geometry(path))


def run_list_case(rng: random.Random, directory: Path) -> None:
    """Write a mutated list file to `directory`, and parse it."""
    (path := directory / "case.lst").write_bytes(mutate_parts([LIST_TEXT.encode()], rng)[0])
    expand_inputs([path])


TARGETS: dict[str, tuple[Callable[[random.Random, Path], None], type[Exception]]] = {
    **{name: (partial(run_stream_case, name), CorruptError) for name in (*PROTOCOLS, "simplon")},
    "geometry": (run_geometry_case, InputError),
    "list": (run_list_case, InputError),
}


def run_cases(target: str, seeds: range, directory: Path) -> Iterator[tuple[int, str]]:
    """Run `target` once for each of `seeds`; yield (seed, "read", "refused" or a traceback)."""
    run_case, expected_error = TARGETS[target]
    for seed in seeds:
        try:
            run_case(random.Random(seed), directory)
        except expected_error:
            yield seed, "refused"
        except Exception:  # noqa: BLE001  # any other exception is a failed case
            yield seed, traceback.format_exc(-3)
        else:
            yield seed, "read"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--cases", type=int, default=100_000, help="total, divided among the targets"
    )
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first case")
    parser.add_argument("--target", choices=TARGETS, action="append")
    args = parser.parse_args()
    targets = args.target or list(TARGETS)
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    faulthandler.enable()
    seeds, failure_count = range(args.seed, args.seed + args.cases // len(targets)), 0
    for target in targets:
        outcomes, slowest_s, previous_time = Counter[str](), 0.0, time.process_time()
        with tempfile.TemporaryDirectory() as directory:
            for seed, outcome in run_cases(target, seeds, Path(directory)):
                faulthandler.dump_traceback_later(CASE_TIMEOUT_S, exit=True)
                slowest_s, previous_time = (
                    max(slowest_s, time.process_time() - previous_time),
                    time.process_time(),
                )
                if outcome not in ("read", "refused") and not outcomes[outcome]:
                    print(f"--target {target} --seed {seed} --cases 1\n{outcome}")
                outcomes[outcome] += 1
        read_count, refused_count = outcomes["read"], outcomes["refused"]
        failure_count += (failed_count := len(seeds) - read_count - refused_count)
        print(
            f"{target}: {read_count} read, {refused_count} refused, {failed_count} failed; "
            f"slowest {slowest_s:.2f} s"
        )
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
