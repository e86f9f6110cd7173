import numpy as np
import pytest

from hitfinder.errors import InputError
from hitfinder.indexing import create_unit_cell, format_cell_file, read_cell_file
from hitfinder.indexing.unit_cell import build_cell_tables, compute_cell_parameters
from tests.indexing.synthetic import BRAVAIS_CELLS

LYSOZYME = BRAVAIS_CELLS["tP"]
CELL_TEXT = format_cell_file(LYSOZYME)


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(text):
        path = tmp_path / "sample.cell"
        path.write_bytes(text.encode())
        return read_cell_file(path)

    return write_and_read


@pytest.mark.parametrize("name", BRAVAIS_CELLS)
def test_written_cell_is_read_back(read_text, name):
    assert read_text(format_cell_file(BRAVAIS_CELLS[name])) == BRAVAIS_CELLS[name]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CELL_TEXT.replace("\n", "\r\n"),
        CELL_TEXT.replace(" = ", "=").replace(" A", "Å"),
        CELL_TEXT.replace("79.0000 A", "7.9 nm ; from the histogram"),
        CELL_TEXT.upper(),
        CELL_TEXT.replace("unique_axis = c\n", ""),
        CELL_TEXT.replace("a = 79.0000 A", "a = 79.0001 A").replace("b = 79.0000", "b = 78.9999"),
        f"clen = 1\n----- Begin unit cell -----\n{CELL_TEXT}----- End unit cell -----\nx = 1\n",
    ],
)
def test_spelling_does_not_change_the_cell(read_text, text):
    assert read_text(text) == LYSOZYME


@pytest.mark.parametrize(
    ("record", "symbol"),
    [
        ("   79.100   79.100   37.900  90.00  90.00  90.00 P 43 21 2     8", "tPc"),
        (" 79.1 79.1 37.9 90 90 90 P43212", "tPc"),
        (" 79.1 79.1 37.9 90 90 90 P 43 21 2 8", "tPc"),
        ("  110.000   62.000   71.000  90.00 112.00  90.00 C 1 2 1       4", "mCb"),
        ("   50.000   62.000   71.000  90.00  90.00 101.00 P 1 1 21", "mPc"),
        ("   50.000   62.000   71.000  90.00 101.00  90.00 P 2           3", "mPb"),
        ("   82.500   82.500   34.000  90.00  90.00 120.00 H 3          18", "hHc"),
        ("   82.500   82.500   34.000  90.00  90.00 120.00 R 3 2", "hHc"),
        ("   49.000   49.000   49.000 114.80 114.80 114.80 R 3           6", "rR"),
        ("   60.000   60.000   90.000  90.00  90.00 120.00 P 32 2 1      6", "hPc"),
        ("  182.000  182.000  182.000  90.00  90.00  90.00 F 4 3 2      96", "cF"),
        ("   48.000   57.000   66.000  81.00  97.00 104.00 P 1           1", "aP"),
    ],
)
def test_pdb_record_gives_its_lattice(read_text, record, symbol):
    cell = read_text(f"HEADER    PROTEIN\nREMARK   3 B = 20\nCRYST1{record}\nEND\n")
    assert cell.lattice_symbol == symbol
    assert cell.parameters == pytest.approx([float(word) for word in record.split()[:6]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no unit cell"),
        (CELL_TEXT.replace("c = 38.0000 A\n", ""), "lacks c"),
        (CELL_TEXT.replace("38.0000 A", "38,4 A"), "line 8"),
        (CELL_TEXT.replace("38.0000 A", "38.4"), "unit"),
        (CELL_TEXT.replace("b = 79", "b = 89"), "not tetragonal"),
        (CELL_TEXT.replace("centering = P", "centering = F"), "P or I"),
        (CELL_TEXT.replace("centering", "centerin"), "unknown key"),
        (CELL_TEXT.replace("90.0000 deg", "170 deg"), "no volume"),
        (CELL_TEXT + "a = 80 A\n", "both set a"),
        ("CRYST1    1.000    1.000    1.000  90.00  90.00  90.00 P 1           1", "edge a"),
        ("CRYST1   79.100   79.100   37.900  90.00  90.00  90.00 Q 9", "space group"),
    ],
)
def test_faulty_file_is_refused_with_the_cause(read_text, text, message):
    with pytest.raises(InputError, match=message):
        read_text(text)


def test_mutated_files_raise_only_input_errors(read_text):
    rng = np.random.default_rng(0)
    pdb_text = "CRYST1   79.100   79.100   37.900  90.00  90.00  90.00 P 43 21 2     8"
    refused_count = 0
    for text in (CELL_TEXT, pdb_text) * 100:
        characters = list(text)
        characters[rng.integers(len(text))] = rng.choice([*"019e-. =\nHRÅ", "", "1e999"])
        try:
            assert build_cell_tables(read_text("".join(characters))).volume > 0
        except InputError:
            refused_count += 1
    assert 0 < refused_count < 200


@pytest.mark.parametrize("name", BRAVAIS_CELLS)
def test_tables_hold_the_lattice_and_its_symmetry(name):
    cell = BRAVAIS_CELLS[name]
    tables = build_cell_tables(cell)
    conventional = tables.to_conventional @ tables.basis
    assert compute_cell_parameters(conventional) == pytest.approx(cell.parameters)
    point_count = {"P": 1, "R": 1, "C": 2, "I": 2, "H": 3, "F": 4}[cell.centering]
    assert tables.volume * np.linalg.det(conventional) == pytest.approx(1 / point_count)
    transforms = tables.basis @ tables.rotations @ np.linalg.inv(tables.basis)
    assert transforms == pytest.approx(transforms.round(), abs=1e-6)
    counts = {"a": (1, 6), "m": (2, 4), "o": (4, 3), "t": (8, 2), "c": (24, 1), "hP": (12, 2)}
    expected = counts.get(name, counts.get(name[0], (6, 2)))
    assert (len(tables.rotations), len(tables.strains)) == expected


def test_rhombohedral_cell_on_hexagonal_axes_is_centred_h():
    cell = create_unit_cell((105, 105, 120, 90, 90, 120), "rhombohedral", "R")
    assert cell == BRAVAIS_CELLS["hH"]
