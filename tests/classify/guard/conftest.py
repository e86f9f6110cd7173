import pytest

from hitfinder import HitFinder
from tests.classify.guard.networks import write_veto_all_weights


@pytest.fixture(scope="session")
def veto_all_model(tmp_path_factory):
    return write_veto_all_weights(tmp_path_factory.mktemp("weights") / "veto_all.safetensors")


@pytest.fixture(scope="session")
def judge_by_guard(veto_all_model):
    """Classifies one frame with the guard's fixed limits, and a network that vetoes it."""
    return HitFinder(model=veto_all_model, learn=False, device="cpu").judge


@pytest.fixture
def guard_finder(veto_all_model):
    return HitFinder(model=veto_all_model, device="cpu")
