import numpy as np
import pytest

from hitfinder.detector.context import Calibration, Context
from hitfinder.frame import Candidates, Frame, Image, Judgement, Verdict
from hitfinder.indexing import IndexingContext
from hitfinder.pipeline.indexing import OnlineRefiner, add_lattices, describe_geometry
from tests.indexing import synthetic

CELL = synthetic.BRAVAIS_CELLS["tP"]


@pytest.mark.parametrize(("cell_name", "verdict"), [("tP", Verdict.MAYBE), ("oP", Verdict.MISS)])
def test_only_a_lattice_overrules_a_miss(cell_name, verdict):
    rng = np.random.default_rng(0)
    spots = synthetic.create_frame(rng, CELL, [synthetic.draw_basis(rng, CELL)], 12).candidates
    pixels = synthetic.render_pixels(rng, [], [])
    image = Image.from_array(pixels.values)
    judgement = add_lattices(
        Judgement(Verdict.MISS),
        Candidates(spots, pixels.is_good, (0, 65000, 1, 0)),
        Frame("", "", {"data": image}),
        image,
        IndexingContext(synthetic.BRAVAIS_CELLS[cell_name], synthetic.DETECTOR),
    )
    assert judgement.verdict == verdict


@pytest.mark.parametrize(("beam_px", "is_warned"), [((1, -1), False), ((6, -4), True)])
def test_learned_centre_warns_without_a_cell(beam_px, is_warned):
    calibration = Calibration(100, beam_px=(0, 0), background_beam_px=beam_px)
    warning = describe_geometry(Context(synthetic.create_description().setup, calibration), None)
    assert bool(warning and "x = +6.0 and y = -4.0" in warning) == is_warned


@pytest.mark.parametrize(
    ("does_fail", "expected"), [(False, [4, 12, 36, 96, 156, 216]), (True, [4, 12, 36, 108])]
)
def test_refinements_grow_rarer(does_fail, expected):
    refiner, counts = OnlineRefiner(first_count=4), []
    for count in range(1, 251):
        refiner.add_frame(None)
        if refiner.is_due:
            counts.append(count)
            refiner.take_frames()
            if does_fail:
                refiner.record_failure()
    assert counts == expected
