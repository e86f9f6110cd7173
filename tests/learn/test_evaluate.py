import json
import re

import numpy as np
import pytest

from hitfinder.classify.scanner import Scanner
from hitfinder.config.model import ModelSettings
from hitfinder.detector.setup import Setup
from hitfinder.errors import OutputError
from hitfinder.frame import Image, Judgement, Verdict
from hitfinder.learn.evaluate.labelled import score_judgements
from hitfinder.learn.inject import SpotInjector, draw_spot_strengths


@pytest.fixture
def simulated(hitfinder, tmp_path):
    path = tmp_path / "run.cxi"
    hitfinder("simulate", "-o", path, "--frames", 60, "--megapixels", 0.25, "--seed", 905)
    return path


def test_scores_match_a_case_worked_by_hand():
    def make_judgement(verdict, value, probability):
        return Judgement(Verdict(verdict), value, (1 - probability, probability, 0))

    cases = [
        ("miss", make_judgement("miss", -5, 0.05)),
        ("no-crystal", make_judgement("miss", -4, 0.05)),
        ("miss", make_judgement("maybe", 2, 0.8)),
        ("faint", make_judgement("miss", 0, 0.05)),
        ("maybe", make_judgement("miss", -1, 0.05)),
        ("maybe", make_judgement("maybe", 3, 0.8)),
        ("hit", make_judgement("maybe", 4, 0.8)),
        ("hit", Judgement(Verdict.UNCLASSIFIED)),
    ]
    scores = score_judgements(*zip(*cases, strict=True))
    assert scores.recall == pytest.approx({"miss": 2 / 3, "maybe": 0.5, "hit": 0})
    assert scores.kept == pytest.approx({"miss": 1 / 3, "faint": 0, "maybe": 0.5, "hit": 1})
    assert scores.confusion["hit"]["unclassified"] == 1
    assert [(b.frames, b.observed) for b in scores.calibration] == [(4, 0.25), (3, 2 / 3)]
    assert scores.calibration_error == pytest.approx((4 * 0.2 + 3 * (0.8 - 2 / 3)) / 7)
    assert [(p.blanks_kept, p.hits_kept) for p in scores.curve] == [(0, 0.75), (1 / 3, 1)]


@pytest.mark.parametrize(("gain", "level"), [(1, 0.01), (1, 100), (20, 100)])
def test_added_spots_have_the_strength_that_is_claimed(gain, level):
    rng = np.random.default_rng(0)
    blank = (gain * rng.poisson(level, (600, 600))).astype("u2")
    blank[300:320] = 65535
    scanner, image = Scanner(ModelSettings()), Image.from_array(blank)
    injector = SpotInjector(
        scanner, image, scanner.calibrate_from_frame(image, Setup(blank.shape, blank.dtype))
    )
    shot = injector.inject_spots(rng, np.full(60, 2.0), 0.7)
    added = (shot.pixels.astype(int) - blank) / gain
    centres = np.rint([shot.spots["ss"], shot.spots["fs"]]).astype(int).T
    spot_sums = [added[ss - 1 : ss + 2, fs - 1 : fs + 2].sum() for ss, fs in centres]
    assert np.mean(spot_sums) == pytest.approx(max(2 * 8, 2 * 5 * (9 * level) ** 0.5), rel=0.12)
    assert added.min() == 0 == added[300:320].max()


@pytest.mark.parametrize("visible", [0, 1, 4, 200])
def test_a_crystal_has_as_many_visible_spots_as_asked(visible):
    assert (draw_spot_strengths(np.random.default_rng(0), visible) >= 1).sum() == visible


@pytest.mark.slow
def test_a_simulated_run_is_scored_against_the_labels_beside_it(hitfinder, simulated):
    scores = json.loads(hitfinder("evaluate", simulated, "--json"))
    assert sum(sum(row.values()) for row in scores["confusion"].values()) == 60
    assert scores["kept"]["hit"] == 1
    assert scores["kept"]["miss"] < 0.1


@pytest.mark.slow
def test_scores_are_printed_as_tables_by_default(hitfinder, simulated):
    output = hitfinder("evaluate", simulated)
    assert "Confusion matrix" in output
    assert re.search(r"\n +hit .* 100\.0%", output)


@pytest.mark.slow
def test_stronger_and_more_spots_are_kept_more_often(hitfinder, simulated):
    limit = json.loads(hitfinder("evaluate", simulated, "--inject", "--misses", 8, "--json"))
    assert limit["misses"] == 8
    assert limit["kept"][0][0] < 0.3
    assert limit["kept"][-1][-1] == 1
    assert limit["photons"] == sorted(limit["photons"])


@pytest.mark.parametrize(
    ("arguments", "cause", "code"),
    [
        (("simulate", "-o", "existing.cxi"), "never overwritten", OutputError.exit_code),
        (("simulate", "-o", "a", "--cell", 9, 9, 9, 10, 10, 170), "unit cell", 2),
        (("evaluate", "existing.cxi"), "--inject", 2),
    ],
)
def test_invalid_arguments_give_a_one_line_error(
    hitfinder, tmp_path, monkeypatch, arguments, cause, code
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "existing.cxi").touch()
    (line,) = hitfinder(*arguments, code=code).splitlines()
    assert cause in line
