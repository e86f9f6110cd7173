import json
import re

import h5py
import numpy as np
import pytest

from hitfinder import HitFinder
from hitfinder.classify.weights_file import read_weights
from hitfinder.learn import training_loop
from hitfinder.learn.simulate import draw_random_experiment
from hitfinder.learn.simulate.files import write_run
from hitfinder.learn.whole_frame import fit, simulated
from tests.learn.commands import build_stream_text, create_small_simulator

SHORT_TRAINING = ("--steps", 3, "--batch", 2, "--workers", 1)


@pytest.fixture(autouse=True)
def small_experiments(monkeypatch):
    monkeypatch.setattr(
        simulated, draw_random_experiment.__name__, lambda *_: create_small_simulator().experiment
    )


@pytest.fixture(scope="module")
def shots():
    """Ten hits and ten blanks, alternating."""
    hits, blanks = create_small_simulator(crystal_share=1), create_small_simulator(crystal_share=0)
    return [(blanks, hits)[n % 2].simulate_shot(n).pixels for n in range(20)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "run.cxi"
    frames, _, labels, _ = write_run(path, create_small_simulator(), range(40))
    return frames, labels


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_weights(hitfinder, tmp_path, monkeypatch):
    command = "train", "--model", "alexnet", "--experiments", 4, *SHORT_TRAINING, "-o"
    hitfinder(*command, tmp_path / "uninterrupted.safetensors")
    augment_image, calls = fit.augment_image, []

    def interrupt_fifth_call(*arguments):
        calls.append(None)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return augment_image(*arguments)

    monkeypatch.setattr(training_loop, "CHECKPOINT_INTERVAL_S", -1)
    monkeypatch.setattr(fit, "augment_image", interrupt_fifth_call)
    assert "to resume" in hitfinder(*command, tmp_path / "resumed.safetensors", code=130)
    hitfinder(*command, tmp_path / "resumed.safetensors")
    assert len(calls) == 7  # only the last batch of two was left
    resumed, uninterrupted = (path.read_bytes() for path in sorted(tmp_path.iterdir()))
    assert resumed == uninterrupted


@pytest.mark.slow
def test_the_default_model_from_the_simulator_depends_on_the_seed_alone(hitfinder, tmp_path):
    command = (
        "train",
        "--experiments",
        3,
        "--patch-steps",
        3,
        *SHORT_TRAINING,
        "--work",
        tmp_path / "work",
    )
    hitfinder(*command, "-o", tmp_path / "first.safetensors")
    for checkpoint in (tmp_path / "work").glob("checkpoint*"):
        checkpoint.unlink()
    hitfinder(*command, "-o", tmp_path / "second.safetensors")
    first, second = (path.read_bytes() for path in tmp_path.glob("*.safetensors"))
    assert first == second


@pytest.mark.slow
def test_the_default_model_learns_what_labels_say(hitfinder, run, tmp_path):
    frames, labels = run
    wrong, weights = tmp_path / "wrong.csv", tmp_path / "contrary.safetensors"
    swapped = {"hit": "miss", "miss": "hit"}
    wrong.write_text(re.sub("hit|miss", lambda match: swapped[match[0]], labels.read_text()))
    options = "--experiments", 0, "--steps", 150, "--batch", 8, "--rate", 0.01, "--workers", 1
    hitfinder("train", frames, "--labels", wrong, *options, "-o", weights)
    finder = HitFinder(model=weights)
    hit, blank = (
        finder.judge(create_small_simulator(0, 0.1, n).simulate_shot(99).pixels) for n in (1, 0)
    )
    assert blank.score > hit.score + 2


@pytest.fixture
def stream_command(run, tmp_path):
    """Return a `train` command whose labels are a stream with ten indexed frames."""
    stream = tmp_path / "run.stream"
    stream.write_text(build_stream_text(run[0], {f"//{n}": n % 2 == 0 for n in range(20)}))
    command = "train", "--model", "deepfreak", "--labels", stream, *SHORT_TRAINING
    return *command, "-o", tmp_path / "out.safetensors"


@pytest.mark.slow
def test_a_stream_alone_is_refused_for_lack_of_misses(hitfinder, stream_command):
    assert "needs hits, and misses" in hitfinder(*stream_command, "--experiments", 0, code=2)


@pytest.mark.slow
def test_a_stream_is_trained_on_with_simulated_frames(hitfinder, stream_command, tmp_path):
    output = hitfinder(*stream_command, "--experiments", 4)
    assert "no labelled miss" in output
    assert re.search(r"labelled test frames.*\n +hit +1 ", output)
    assert "10 labelled frames" in read_weights(str(tmp_path / "out.safetensors"))[0].command


@pytest.mark.slow
def test_the_documented_command_for_cxidb_76(hitfinder, shots, tmp_path):
    frames, labels = tmp_path / "r0018_2000.h5", tmp_path / "LN83" / "expert_annotation.txt"
    with h5py.File(frames, "w") as file:
        file["metadata/idh5_version"] = 1
        for name, part in (("000000", shots[:8]), ("000001", shots[8:])):
            file[f"data/{name}/images"] = np.where(np.array(part) < 65535, part, 0).astype("i4")
    labels.parent.mkdir()
    words = ("MISS", "HIT", "MISS", "MAYBE")
    labels.write_text("".join(f"{frames.name} [{n + 1:4}] {words[n % 4]}\n" for n in range(20)))
    weights = tmp_path / "LN83.safetensors"
    command = "train", frames, "--labels", labels, "--model", "alexnet", "--published"
    output = hitfinder(*command, "-o", weights, *SHORT_TRAINING)
    assert "trained on 10 frames" in output
    assert re.findall(r"\n  (miss|maybe|hit) +(\d)", output) == [
        ("miss", "3"),
        ("maybe", "2"),
        ("hit", "1"),
    ]
    assert not read_weights(str(weights))[0].preprocessing["mends"]
    scores = json.loads(
        hitfinder("evaluate", frames, "--labels", labels, "--model", weights, "--json")
    )
    assert [sum(row.values()) for row in scores["confusion"].values()] == [10, 5, 5]


@pytest.mark.parametrize("model", ["deepfreak", "forest", "svm"])
@pytest.mark.slow
def test_the_documented_commands_for_diffranet(hitfinder, shots, tmp_path, model):
    pytest.importorskip("skimage")
    image = pytest.importorskip("PIL.Image")
    for dataset, classes, image_count in (("synthetic", (0, 0, 1, 1, 1), 4), ("real", (0, 1), 2)):
        for number, is_hit in enumerate(classes, 1):
            (directory := tmp_path / dataset / str(number)).mkdir(parents=True)
            for n in range(image_count):
                pixels = shots[(2 * (number * image_count + n) + is_hit) % len(shots)]
                grey = np.where(pixels < 65535, np.minimum(pixels, 250), 0).astype("u1")
                image.fromarray(grey).save(directory / f"fake_{n}.png")
    command = "train", "--model", model, "--published", "--labels", tmp_path / "synthetic"
    command += "--test-labels", tmp_path / "real", "-o", tmp_path / "out.safetensors"
    output = hitfinder(*command, *SHORT_TRAINING * (model == "deepfreak"))
    assert re.findall(r"\n  (miss|diffraction) +(\d)", output) == [
        ("miss", "2"),
        ("diffraction", "2"),
    ]
    assert "trained on 15 frames" in output
    assert re.search(r"as diffraction or none, \d+", output)


@pytest.mark.slow
def test_a_search_trains_with_the_best_trial(hitfinder, run, tmp_path):
    pytest.importorskip("optuna")
    command = (
        "train",
        run[0],
        "--labels",
        run[1],
        "--experiments",
        0,
        "--search",
        3,
        *SHORT_TRAINING,
    )
    output = hitfinder(*command, "-o", tmp_path / "out.safetensors")
    assert "trial 3, 1/9" in output
    assert "best of 3 trials" in output


@pytest.mark.parametrize("model", ["forest", "svm"])
@pytest.mark.slow
def test_the_shipped_baselines_are_evaluated(hitfinder, run, model):
    pytest.importorskip("skimage")
    scores = json.loads(hitfinder("evaluate", run[0], "--model", model, "--json"))
    assert sum(sum(row.values()) for row in scores["confusion"].values()) == 40
    assert len({point["threshold"] for point in scores["curve"]}) > 3  # frames score differently


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-o", "run.cxi"], "must end in .safetensors"),
        (["run.cxi"], "need --labels"),
        (["--experiments", 0], "nothing to train on"),
        (["--model", "resnet"], "no model 'resnet'"),
        (["--published"], "papers' models"),
        (["--model", "alexnet", "--patch-steps", 1], "no patches"),
        (["--labels", "absent.csv"], "cannot read absent.csv"),
    ],
)
def test_invalid_options_are_refused_before_any_output(
    hitfinder, tmp_path, monkeypatch, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    assert cause in hitfinder("train", "-o", "out.safetensors", *arguments, code=2)
    assert list(tmp_path.iterdir()) == []
