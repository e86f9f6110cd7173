import logging
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hitfinder.config.run import MonitorSettings
from hitfinder.frame import Judgement, Verdict
from hitfinder.monitor.collector import PlotDataCollector
from hitfinder.monitor.logs import log
from hitfinder.monitor.rates import LabelCounts, ScanMap, Timeline
from hitfinder.monitor.run_plots import RunPlots
from tests.monitor import factories

HIT, MAYBE, MISS = (
    factories.create_sample(verdict) for verdict in (Verdict.HIT, Verdict.MAYBE, Verdict.MISS)
)


def copy_sample(sample, score=1.0, **fields):
    return replace(sample[0], fields=fields), replace(sample[1], score=score)


def create_plots(samples, **options):
    run_plots = RunPlots(is_live=False)
    run_plots.apply_updates(factories.collect_updates(samples, **options))
    return run_plots


def test_rates_by_group_and_pulse():
    samples = [
        copy_sample(HIT, group=1, pulse=0),
        copy_sample(MISS, group=1.0, pulse=4),
        copy_sample(MAYBE, group="off"),
    ]
    in_train = copy_sample(HIT, train_id=9, pulse_id=4)
    unclassified = HIT[0], Judgement(Verdict.UNCLASSIFIED)
    invalid_fields = copy_sample(
        MISS, group=np.nan, pulse="x", pulse_id=10**10, scan_x=10**400, scan_y=1
    )
    plots = create_plots([*samples, in_train, unclassified, invalid_fields]).build_plot_data(
        latest=True
    )
    assert plots["counts"] == [2, 1, 2]
    assert plots["groups"]["rows"] == [["1", 1, 0, 1], ["off", 0, 1, 0], ["none", 1, 0, 1]]
    assert plots["pulses"]["rows"] == [["0", 1, 0, 0], ["4", 1, 0, 1]]
    assert plots["scan"] is None


def test_peaks_are_binned_in_the_peakogram():
    run_plots = create_plots([HIT, MAYBE, MISS])
    sums = run_plots.build_plot_data(latest=True)["sums"]
    peakogram = sums["peakogram"]
    (row,) = peakogram["counts"]
    assert peakogram["decades"][0] <= np.log10(500) < peakogram["decades"][1]
    radii = np.hypot(*np.array(list(factories.SPOTS.values())).T)
    columns = (radii / peakogram["reach_px"] * len(row)).astype(int)
    assert row == (2 * np.bincount(columns, minlength=len(row))).tolist()


def test_the_powder_has_the_peaks_of_hits_and_maybes():
    assert create_plots([HIT, MAYBE, MISS]).build_image("powder", latest=True)["count"] == 8


def test_the_radial_profile_of_misses_is_the_background():
    profiles = create_plots([MISS]).build_plot_data(latest=True)["sums"]["profile"]
    assert np.nanmedian(profiles["miss"]) == pytest.approx(10, rel=0.01)


def test_masked_pixels_are_counted():
    assert create_plots([MISS]).masked_pixels == 1600


def test_the_gallery_holds_the_extremes_of_all_workers():
    run_plots = create_plots(
        [copy_sample(MISS, score) for score in (1, 9, 3, 2)] + [copy_sample(HIT, 50)]
    )
    run_plots.apply_updates(
        factories.collect_updates(
            [copy_sample(MISS, 8), copy_sample(MAYBE, 11), copy_sample(HIT, np.nan)], first_index=5
        )
    )
    items = [(str(item.category), item.caption.index) for item in run_plots.gallery]
    assert items == [
        *[("best", 4), ("best", 7)],
        *[("weakest", 6), ("weakest", 4)],
        *[("nearest", 1), ("nearest", 5), ("nearest", 2)],
    ]


def test_a_moved_detector_starts_a_new_powder():
    run_plots = create_plots([HIT, HIT])
    run_plots.apply_updates(
        factories.collect_updates([HIT], factories.create_context(distance_m=0.1002))
    )
    run_plots.apply_updates(
        factories.collect_updates([HIT], factories.create_context(distance_m=0.2))
    )
    assert [
        run_plots.build_image("powder", latest=latest)["count"] for latest in (True, False)
    ] == [4, 12]


def test_saved_plots_continue_to_accumulate():
    saved = create_plots([copy_sample(HIT, group="a", scan_x=1, scan_y=2), MISS]).serialize_state()
    run_plots = RunPlots(saved, is_live=False)
    run_plots.apply_updates(
        factories.collect_updates([copy_sample(HIT, group="a", scan_x=2, scan_y=2)], first_index=2)
    )
    assert run_plots.groups["a"] == {"hit": 2, "maybe": 0, "miss": 0}
    assert run_plots.build_image("powder", latest=True)["count"] == 8
    assert run_plots.build_plot_data(latest=True)["scan"]["x"] == (1, 2, 2)


@pytest.mark.parametrize("corrupted_range", [slice(None, -9), slice(4, None)])
def test_corrupt_saved_plots_are_discarded_with_a_warning(caplog, monkeypatch, corrupted_range):
    monkeypatch.setattr(log, "propagate", True)
    saved = create_plots([MISS]).serialize_state()
    with caplog.at_level(logging.WARNING):
        assert RunPlots(saved[corrupted_range]).verdict_counts == [0, 0, 0]
    assert "corrupt" in caplog.text


@pytest.mark.parametrize("http", [None, "0"])
def test_pixel_work_does_not_grow_with_the_frame_rate(monkeypatch, http):
    now, context = [0.0], factories.create_context()
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    collector = PlotDataCollector()
    collector.apply_settings(MonitorSettings(http=http), worker_count=2, is_live=True)
    updates = []
    for index in range(3000):
        now[0] = index / 1000
        collector.record_frame(index, 0.0, *HIT, context)
        updates += collector.take_updates()
    assert len(updates) == 12
    assert 4 <= sum(len(update.samples) for update in updates) <= 12
    assert sum(len(update.previews) for update in updates) == (3 if http else 0)


def test_an_undecodable_frame_drops_the_update_without_raising():
    frame, judgement = HIT
    broken = replace(frame, channels={"data": replace(frame.image, data=b"cut short")})
    assert factories.collect_updates([(broken, judgement)]) == []


def test_old_previews_are_evicted():
    run_plots, (update,) = RunPlots(), factories.collect_updates([HIT])
    for _ in range(100):
        run_plots.previews.add_preview(update.previews[0], update.geometry)
    assert run_plots.previews.get_preview_ids() == {
        "hit": list(range(71, 101)),
        "maybe": [],
        "miss": [],
    }
    assert run_plots.previews.render_preview(1, False, None) == b"null"


@given(st.lists(st.tuples(st.integers(0, 10**10), st.integers(0, 2)), min_size=1))
def test_a_timeline_is_bounded_and_loses_nothing(frames):
    timeline = Timeline()
    for position, code in frames:
        timeline.add_frames(np.array([position]), np.array([code]))
    plot = timeline.build_plot_data()
    expected = np.zeros((len(plot["counts"]), 3), int)
    for position, code in frames:
        expected[(position - plot["start"]) // plot["width"], code] += 1
    assert plot["counts"] == expected.tolist()
    assert len(expected) <= 300


def test_a_sliding_timeline_extends_to_the_end_time():
    timeline = Timeline(is_sliding=True)
    timeline.add_frames(np.array([0.5, 1000.5]), np.array([0, 2]))
    assert timeline.build_plot_data(end_time=1002)["counts"] == [[0, 0, 1], [0, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("keep_newest", "expected_labels"), [(False, ["a", "b"]), (True, ["c", "d"])]
)
def test_labels_are_bounded(keep_newest, expected_labels):
    label_counts = LabelCounts(2, keep_newest)
    label_counts.add_frames(list("abcd"), np.zeros(4, int))
    assert (list(label_counts.counts), label_counts.overflow) == (expected_labels, [2, 0, 0])


@pytest.mark.parametrize("pass_count", [1, 60])
def test_a_scan_map_uses_the_pitch_of_the_chip(pass_count):
    scan = ScanMap()
    y, x = np.indices((50, 80)).reshape(2, -1)
    for _ in range(pass_count):
        scan.add_frames(0.125 * x - 3, 0.1 * y, x == 7)
    plot = scan.build_plot_data()
    assert (plot["x"], plot["y"][2]) == ((-3, 6.875, 80), 50)
    assert plot["shares"] == np.where(x == 7, 101, 1).astype("u1").tobytes()
    assert len(scan.points) < 7e6
