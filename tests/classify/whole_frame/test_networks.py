from dataclasses import replace

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest
import torch

from hitfinder import HitFinder
from hitfinder.classify import Classifier
from hitfinder.classify.weights_file import read_weights, write_weights
from hitfinder.classify.whole_frame import ARCHITECTURES, get_network_class
from hitfinder.classify.whole_frame.model import load_network
from hitfinder.codec import encode
from hitfinder.config.model import ModelSettings
from hitfinder.detector.context import Calibration, Context
from hitfinder.errors import InputError
from hitfinder.learn.simulate import Simulator, build_standard_experiment

pytestmark = pytest.mark.parametrize("name", ARCHITECTURES)


def create_simulator(crystal_share):
    experiment = build_standard_experiment(0.5, crystal_share=crystal_share)
    return Simulator(replace(experiment, sample=replace(experiment.sample, spots=(80, 200))), 3)


def test_the_parameters_are_as_many_as_published(name):
    count = sum(parameter.numel() for parameter in get_network_class(name)().parameters())
    assert count == {"alexnet": 7_291, "deepfreak": 405_373}[name]


def test_folding_batch_norm_changes_no_logit(name):
    network, side = load_network(name)[1].eval(), get_network_class(name).preprocessor.crop
    image = 0.3 * torch.randn(1, side, side, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        assert torch.allclose(network(image), network.fold_batch_norm()(image), atol=1e-3)


@pytest.mark.slow
def test_shipped_weights_keep_hits_and_veto_blanks(name):
    finder = HitFinder(model=name, learn=False)
    hits, blanks = (
        list(finder.judge_all(source.simulate_shot(n).pixels for n in range(5)))
        for source in (create_simulator(1), create_simulator(0))
    )
    assert [j.verdict for j in hits + blanks] == ["hit"] * 5 + ["miss"] * 5
    assert all(j.spots > 30 and sum(j.probabilities) == pytest.approx(1) for j in hits)
    assert read_weights(name)[0].command.startswith(f"hitfinder train --model {name} ")


def test_a_damaged_frame_does_not_shift_its_neighbours(name):
    hits, blanks = create_simulator(1), create_simulator(0)
    hit, blank = encode(hits.simulate_shot(0).pixels), encode(blanks.simulate_shot(0).pixels)
    images = [blank, replace(hit, data=hit.data[:999]), hit]
    judgements = Classifier(ModelSettings(name)).judge(
        images, Context(hits.get_setup(), Calibration(1))
    )
    assert [j.verdict for j in judgements] == ["miss", "corrupt", "hit"]


@pytest.mark.slow
def test_real_frames(name, test_data):
    finder = HitFinder(model=name, learn=False)
    for file, kept in (("rayonix_lcls_spots", True), ("pilatus300k_water_blank", False)):
        with h5py.File(test_data / "frames" / f"{file}.h5") as frames:
            data = frames["data"]
            pixels = np.asarray(data[0] if data.ndim == 3 else data)
        assert (finder.judge(pixels).verdict != "miss") == kept


def test_weights_for_other_preprocessing_are_refused(name, tmp_path):
    metadata, tensors = read_weights(name)
    path = tmp_path / "later.safetensors"
    write_weights(path, replace(metadata, preprocessing={"version": 99, "mends": 1}), tensors)
    with pytest.raises(InputError, match="upgrade"):
        Classifier(ModelSettings(str(path)))
