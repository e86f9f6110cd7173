"""When the deaths of a worker fail readiness or count as a crash loop."""

from hitfinder.run.worker_handle import CrashHistory, WorkerExited


def test_an_exception_fails_readiness_until_a_frame_is_stored():
    history = CrashHistory()
    history.record_death(WorkerExited(1, "ValueError: no filter"), now=0)
    assert history.is_failing(now=30)
    history.record_stored_frame()
    assert not history.is_failing(now=30)


def test_one_external_kill_does_not_fail_readiness_but_two_do():
    history = CrashHistory()
    history.record_death(WorkerExited(-9), now=0)
    assert not history.is_failing(now=1)
    history.record_death(WorkerExited(-9), now=10)
    assert history.is_failing(now=11)


def test_a_slow_crash_loop_is_counted():
    history = CrashHistory()
    for minute in range(8):
        history.record_death(WorkerExited(1), now=60 * minute)
    assert history.death_count == 8
