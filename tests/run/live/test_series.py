"""Missing ids, and the binding of a series' layouts to setups, without processes or sockets."""

import time
from types import SimpleNamespace

import pytest

from hitfinder.config import load_config
from hitfinder.detector.setup import Metadata
from hitfinder.monitor.counters import Fault, RunCounters
from hitfinder.monitor.run_plots import RunPlots
from hitfinder.run.live.event_ids import IdResetDetector
from hitfinder.run.live.series_coordinator import SeriesCoordinator
from hitfinder.run.live.series_tracker import SeriesTracker
from hitfinder.run.messages import Arrival, BindingRequest, Layout
from hitfinder.run.recorder import RunRecorder
from hitfinder.sources.events import SeriesEnd, SeriesStart
from hitfinder.store.output_directory import OutputDirectory
from hitfinder.transport.series_messages import SeriesEnded, SeriesStarted
from tools.faults import harness

CONFIG = load_config(None, {"live.quiet_s": 0.001, "live.start_wait_s": 1000})


@pytest.fixture
def recorder(tmp_path):
    with OutputDirectory(tmp_path) as directory:
        yield RunRecorder(directory, RunCounters(), RunPlots(None), CONFIG)


@pytest.fixture
def tracker(recorder):
    """A tracker in which the series "s" has announced 10 frames."""
    tracker = SeriesTracker(CONFIG.live, recorder, lambda _: None)
    tracker.record_start(make_start("s", 10, "first"), is_local=True)
    return tracker


def make_start(series, frame_count, token, distance_m=None):
    return SeriesStarted(SeriesStart(series, Metadata(distance_m=distance_m), frame_count), token)


def make_request(series):
    return BindingRequest(Layout(series, (8, 8), "<u2"), (), ("data",))


def read_gaps_after_idle(tracker, recorder):
    """Let `live.quiet_s` pass, and return the rows of missing.csv."""
    time.sleep(2 * CONFIG.live.quiet_s)
    tracker.check_idle_series()
    rows = harness.read_csv(recorder.directory.path / "missing.csv")
    return [(int(row["first"]), int(row["last"]), row["cause"]) for row in rows]


def create_coordinator(config, recorder):
    """Return a coordinator whose setup ids are the distances in the metadata, or 0 without any."""
    contexts = SimpleNamespace(register_setup=lambda _, meta: meta.distance_m if meta else 0)
    return SeriesCoordinator(config, recorder.directory.path, recorder, contexts, lambda _: None)


def test_an_idle_series_logs_its_gaps_but_not_its_tail(tracker, recorder):
    tracker.record_events("s", "1256", 1)
    gaps = read_gaps_after_idle(tracker, recorder)
    assert gaps == [(0, 0, "never_arrived"), (3, 4, "never_arrived")]


def test_an_ended_series_logs_its_tail_and_cancels_a_late_id(tracker, recorder):
    tracker.record_events("s", "1256", 1)
    read_gaps_after_idle(tracker, recorder)
    tracker.record_events("s", "37", 1)
    tracker.record_end("s")
    gaps = read_gaps_after_idle(tracker, recorder)
    assert gaps[2:] == [(3, 3, "arrived_late"), (8, 9, "never_arrived")]
    assert recorder.directory.state.totals.missing == 4


def test_a_sender_that_counts_from_one_has_no_gap(tracker, recorder):
    tracker.record_events("s", map(str, range(1, 11)), 1)
    tracker.record_end("s")
    assert read_gaps_after_idle(tracker, recorder) == []


def test_frames_that_overtake_a_second_start_are_not_missing(tracker, recorder):
    tracker.record_events("s", "0123456789", 1)
    tracker.record_end("s")
    tracker.record_events("s", "01", 2)
    assert tracker.record_start(make_start("s", 4, "second"), is_local=True)
    tracker.record_events("s", "23", 1)
    tracker.record_end("s")
    assert read_gaps_after_idle(tracker, recorder) == []


def test_a_duplicate_start_from_a_peer_is_ignored(tracker):
    assert not tracker.record_start(make_start("s", 10, "first"), is_local=False)


def test_ids_that_are_not_counters_leave_no_gap(tracker, recorder):
    tracker.record_events("trains", ["1000:4", "1007:8", "-3", "9" * 400], 1)
    tracker.record_end("trains")
    assert read_gaps_after_idle(tracker, recorder) == []


def test_late_frames_of_a_series_do_not_close_the_next_before_its_trigger(tracker, recorder):
    tracker.record_start(make_start("armed", 1000, "second"), is_local=True)
    tracker.record_events("s", "0123456789", 2)
    tracker.record_end("s")
    assert read_gaps_after_idle(tracker, recorder) == []
    assert recorder.counters.faults[Fault.NO_END] == 0


def test_ids_that_fail_to_increase_within_a_series_are_resets():
    detector = IdResetDetector()
    frames = [("a", "5"), ("b", "0"), ("a", "7"), ("a", "0"), ("a", "2"), ("a", "x")]
    assert [frame for frame in frames if detector.is_reset(*frame)] == [("a", "0")]


def test_more_series_without_a_start_than_are_tracked_are_all_bound(recorder):
    coordinator = create_coordinator(load_config(None, {"live.start_wait_s": 0.05}), recorder)
    bindings = []
    worker = SimpleNamespace(send=bindings.append)
    for number in range(300):
        coordinator.handle_binding_request(worker, make_request(str(number)))
    time.sleep(0.06)
    coordinator.run_periodic_tasks()
    assert [binding.has_start_message for binding in bindings] == [False] * 300


def test_frames_that_overtake_the_start_of_a_reused_name_get_the_new_setup(recorder):
    coordinator, bindings = create_coordinator(CONFIG, recorder), []
    coordinator.handle_start(make_start("s", None, "old", distance_m=1))
    coordinator.handle_arrivals([Arrival(0, "s", "0"), Arrival(1, "s", "1")], 1)
    coordinator.handle_end(SeriesEnded(SeriesEnd("s")))
    coordinator.handle_arrivals([Arrival(2, "s", "0")], 1)
    coordinator.handle_binding_request(SimpleNamespace(send=bindings.append), make_request("s"))
    coordinator.handle_start(make_start("s", None, "new", distance_m=2))
    assert [(binding.setup_id, binding.has_start_message) for binding in bindings] == [(2, True)]
