"""The combined hash of a replay by release 0.1.0 is recognised, and a new model is named."""

import hashlib
from dataclasses import dataclass, fields, replace

import pytest

from hitfinder.config import load_config
from hitfinder.detector.setup import Setup
from hitfinder.errors import InputError
from hitfinder.run.replay.plan import build_plan
from hitfinder.run.replay.resume import check_resume
from hitfinder.store.output_directory import OutputDirectory
from tests.compatibility.test_release_0_1 import release  # noqa: F401


@dataclass(frozen=True, slots=True, eq=False)
class ExtendedSetup(Setup):
    new_field: int = 0


@pytest.fixture
def directory(request):
    return request.getfixturevalue("release")


def plan_adapted_replay(directory, **flags):
    config = load_config(None, {"detector.geometry": directory / "detector.geom"} | flags)
    return build_plan([directory / "run.h5"], config)


def hash_adapted_weights(directory):
    return hashlib.sha256((directory / "adapted.safetensors").read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("name", "model"),
    [("killed-replay", "default"), ("killed-replay-adapted", "adapted.safetensors")],
)
def test_a_different_model_is_named_with_the_way_to_finish(directory, name, model):
    plan = plan_adapted_replay(directory)
    expected = rf"different model \(.*{model}, .*--model.*hitfinder 0\.1\.0"
    with OutputDirectory(directory / name) as output, pytest.raises(InputError, match=expected):
        check_resume(plan, "0" * 64, output)


def test_new_setup_fields_and_geometry_text_do_not_prevent_a_resume(directory):
    plan = plan_adapted_replay(directory)
    (segment,) = plan.segments
    setup = ExtendedSetup(**{f.name: getattr(segment.setup, f.name) for f in fields(Setup)})
    plan = replace(
        plan, segments=[replace(segment, setup=setup, geometry=f"; new\n{segment.geometry}")]
    )
    with OutputDirectory(directory / "killed-replay-adapted") as output:
        check_resume(plan, hash_adapted_weights(directory), output)
        assert output.state.replay.model_hash == hash_adapted_weights(directory)


@pytest.mark.parametrize("flags", [{"detector.gain": 3.0}, {"output.keep_all": True}])
def test_other_settings_are_refused(directory, flags):
    with (
        OutputDirectory(directory / "killed-replay-adapted") as output,
        pytest.raises(InputError, match="other inputs or settings"),
    ):
        check_resume(
            plan_adapted_replay(directory, **flags), hash_adapted_weights(directory), output
        )
