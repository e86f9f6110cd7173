import pytest
from hypothesis import given
from hypothesis import strategies as st

from hitfinder.errors import InputError
from hitfinder.monitor.crystfel_stream import StreamHeader, StreamReader, read_stream
from tests.monitor.stream_text import HEADER, format_chunk, format_crystal, format_header

TEXT = (
    HEADER
    + format_chunk(
        "/with space/x.cxi", 3, format_crystal([(1, -2, 3), (-100, -101, -102)]), format_crystal()
    )
    + format_chunk("y.cxi", 4)
)


def summarize_chunks(chunks):
    return [
        (
            chunk.file,
            chunk.slot,
            [crystal.parse_miller_indices().tolist() for crystal in chunk.crystals],
        )
        for chunk in chunks
    ]


EXPECTED_CHUNKS = [
    ("/with space/x.cxi", 3, [[[1, -2, 3], [-100, -101, -102]], []]),
    ("y.cxi", 4, []),
]


@pytest.mark.parametrize("text", [TEXT, TEXT.replace("\n", "\r\n"), "\ufeff" + TEXT])
def test_frames_and_crystals_are_read(tmp_path, text):
    (path := tmp_path / "a.stream").write_bytes(text.encode())
    chunks = list(read_stream(path))
    assert summarize_chunks(chunks) == EXPECTED_CHUNKS
    assert [chunk.is_indexed for chunk in chunks] == [True, False]
    first = chunks[0].crystals[0]
    assert (first.cell, first.lattice, first.resolution_a) == (
        (10, 10, 10, 90, 90, 90),
        "cubic",
        4.9,
    )


@given(st.lists(st.integers(0, len(TEXT)), max_size=5))
def test_a_stream_can_grow_by_any_number_of_bytes(tmp_path_factory, lengths):
    path = tmp_path_factory.mktemp("stream") / "a.stream"
    reader, chunks = StreamReader(path), []
    for length in [*sorted(lengths), len(TEXT)]:
        path.write_text(TEXT[:length])
        assert not reader.is_replaced()
        chunks += reader.read_chunks() or []
    assert (summarize_chunks(chunks), reader.damaged_count) == (EXPECTED_CHUNKS, 0)


@given(st.integers(len(HEADER), len(TEXT) - 1), st.binary(max_size=8))
def test_chunks_after_corrupt_bytes_are_read(tmp_path_factory, offset, junk):
    path = tmp_path_factory.mktemp("stream") / "a.stream"
    path.write_bytes(
        TEXT[:offset].encode() + junk + (TEXT[offset + 8 :] + format_chunk("z.cxi", 0)).encode()
    )
    assert list(read_stream(path))[-1].file == "z.cxi"


def test_a_chunk_cut_off_by_a_joined_stream_is_counted(tmp_path):
    (path := tmp_path / "a.stream").write_text(TEXT[:400] + TEXT)
    reader = StreamReader(path)
    assert (summarize_chunks(reader.read_chunks()), reader.damaged_count) == (EXPECTED_CHUNKS, 1)


def test_a_served_frame_is_identified_by_its_copied_headers(tmp_path):
    headers = "header/str/file = frames_1.cxi\nheader/int/slot = 7\n"
    (path := tmp_path / "a.stream").write_text(
        HEADER + format_chunk("ZMQdata", 99, headers=headers)
    )
    assert summarize_chunks(read_stream(path)) == [("frames_1.cxi", 7, [])]


@pytest.mark.parametrize(
    ("options", "has_cell", "expected"),
    [
        ("--peaks=peakfinder8 --indexing=xgandalf", False, StreamHeader()),
        ("--peaks cxi", False, StreamHeader(uses_given_peaks=True)),
        ("--indexing=none", False, StreamHeader(has_indexer=False)),
        ("-p a.cell", True, StreamHeader(has_reference_cell=True)),
        ("-p a.cell --no-check-cell", True, StreamHeader()),
    ],
)
def test_a_chunk_has_the_header_that_precedes_it(tmp_path, options, has_cell, expected):
    first_stream = format_header("--peaks=msgpack") + format_chunk("a.cxi", 0)
    second_stream = format_header(options, has_cell=has_cell) + format_chunk("a.cxi", 1) * 2
    (path := tmp_path / "a.stream").write_text(first_stream + second_stream)
    headers = [chunk.header for chunk in read_stream(path)]
    assert headers == [StreamHeader(uses_given_peaks=True), expected, expected]


def test_an_absent_file_is_rejected(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        list(read_stream(tmp_path / "a"))


def test_a_compressed_file_is_rejected(tmp_path):
    (tmp_path / "a").write_bytes(b"\x1f\x8b compressed")
    with pytest.raises(InputError, match="not a CrystFEL stream"):
        list(read_stream(tmp_path / "a"))


def test_a_real_stream(test_data):
    path = test_data / "files/test.stream"
    text, chunks = path.read_text(), list(read_stream(path))
    assert len(chunks) == text.count("End chunk")
    assert sum(not chunk.is_indexed for chunk in chunks) == text.count("indexed_by = none")
    declared_counts = [
        int(line.split()[-1]) for line in text.splitlines() if "num_reflections" in line
    ]
    assert [
        len(crystal.parse_miller_indices()) for chunk in chunks for crystal in chunk.crystals
    ] == declared_counts
