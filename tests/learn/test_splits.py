import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hitfinder.learn.splits import compute_balanced_probabilities, split_frames
from hitfinder.learn.whole_frame.fit import augment_image


@given(st.lists(st.integers(1, 60), min_size=1, max_size=30))
def test_each_run_is_cut_into_blocks_in_order(sizes):
    runs = np.repeat(np.arange(len(sizes))[::-1], sizes)
    parts, set_indices = split_frames(runs), np.full(len(runs), -1)
    for number, part in enumerate((parts.training, parts.validation, parts.test)):
        set_indices[part] = number
    assert (set_indices >= 0).all()
    assert all((np.diff(set_indices[runs == run]) >= 0).all() for run in set(runs))


def test_many_runs_are_kept_whole():
    runs = np.repeat(np.arange(20), 7)
    parts = split_frames(runs)
    assert [set(runs[part]) for part in (parts.validation, parts.test)] == [
        {14, 15, 16, 17},
        {18, 19},
    ]


def test_rare_classes_are_drawn_as_often_as_common_ones():
    classes = np.repeat([0, 1, 2], [90, 9, 1])
    assert np.bincount(classes, compute_balanced_probabilities(classes)) == pytest.approx(
        [1 / 3] * 3
    )


def test_augmenting_moves_the_spots_with_the_image():
    image, orientations = np.zeros((200, 200)), set()
    image[60, 90], image[61, 92] = 2, 1
    for seed in range(60):
        spots = np.array([[60.5, 90.5], [61.5, 92.5], [-4, 9]])
        moved, positions = augment_image(image, spots, np.random.default_rng(seed))
        assert moved[tuple(positions.astype(int).T)].tolist() == [2, 1]
        orientations.add(tuple(positions[1] - positions[0]))
    assert len(orientations) == 8
