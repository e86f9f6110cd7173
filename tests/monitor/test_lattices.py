import numpy as np
import pytest

from hitfinder.config.run import MonitorSettings
from hitfinder.frame import Verdict
from hitfinder.indexing import IndexingContext, Lattice
from hitfinder.indexing.log_records import ContextRecord, SearchRecord, format_record
from hitfinder.monitor.lattices import LatticeMonitor
from tests.indexing.synthetic import BRAVAIS_CELLS, DETECTOR, draw_basis

CELL = BRAVAIS_CELLS["tP"]


@pytest.fixture(scope="module")
def lattice_data(tmp_path_factory):
    """Two frames a second, alternately of random crystals and of one orientation."""
    rng, records = np.random.default_rng(0), [ContextRecord(IndexingContext(CELL, DETECTOR))]
    fixed_basis = draw_basis(rng, CELL)
    for number in range(120):
        group, basis = ("fixed", fixed_basis) if number % 2 else ("random", draw_basis(rng, CELL))
        lattice = Lattice(tuple(map(tuple, basis.tolist())), (0, 0), 0, 50, 20, 4.0, 3e-4)
        lattices = () if number < 10 else (lattice,) * (2 if number == 11 else 1)
        records.append(SearchRecord(Verdict.HIT, number / 2, {"group": group}, lattices))
    path = tmp_path_factory.mktemp("out") / "lattices.jsonl"
    path.write_text("".join(map(format_record, records)) + 'damaged\n{"type": "sea')
    monitor = LatticeMonitor(path, MonitorSettings())
    monitor.read_new_chunks()
    return monitor.build_plot_data([120, 0, 0], 2.0, {})


def test_frames_and_crystals_are_counted(lattice_data):
    overall = lattice_data["lattices"]["overall"]
    counts = [overall[name] for name in ("searched", "indexed", "multiple", "crystals")]
    assert (counts, lattice_data["damaged"]) == ([120, 110, 1, 111], 1)
    assert overall["crystals_per_minute"] == pytest.approx(112, abs=1)
    assert [histogram["median"] for histogram in overall["cells"]] == pytest.approx(CELL.parameters)


def test_preferred_orientation_shows_in_its_group(lattice_data):
    random, fixed = (lattice_data["lattices"]["groups"][name] for name in ("random", "fixed"))
    assert random["orientation"]["excess"] == pytest.approx(1, abs=0.3)
    assert fixed["orientation"]["excess"] > 10
    assert random["completeness_share"] > 5 * fixed["completeness_share"]
