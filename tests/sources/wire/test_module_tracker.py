from hypothesis import given
from hypothesis import strategies as st

from hitfinder.sources.wire.module_tracker import DROPOUT_EXPOSURE_COUNT, ModuleTracker


@given(st.lists(st.tuples(st.sets(st.integers(0, 2)), st.integers(1, 13)), max_size=6))
def test_only_a_recently_delivered_module_is_a_defect_when_absent(segments):
    exposures = [modules for modules, repeat_count in segments for _ in range(repeat_count)]
    tracker, last_indices = ModuleTracker(), {}
    for index, modules in enumerate(exposures):
        tracker.record_exposure(modules)
        last_indices |= dict.fromkeys(modules, index)
        expected = any(0 < index - last <= DROPOUT_EXPOSURE_COUNT for last in last_indices.values())
        assert bool(tracker.get_defect(modules)) == expected
