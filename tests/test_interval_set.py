from hypothesis import given
from hypothesis import strategies as st

from hitfinder.interval_set import IntervalSet


@given(st.lists(st.integers(0, 40), unique=True), st.integers(0, 20), st.integers(20, 45))
def test_elements_and_gaps_agree_with_a_set(numbers, start, stop):
    intervals = IntervalSet()
    for number in numbers:
        intervals.add_interval(number, number + 1)
    assert [n for n in range(45) if n in intervals] == sorted(numbers)
    gap_elements = [n for gap in intervals.iter_gaps(start, stop) for n in range(*gap)]
    assert gap_elements == [n for n in range(start, stop) if n not in numbers]
    assert intervals.interval_count == sum(n - 1 not in numbers for n in numbers)


@given(st.lists(st.integers(0, 12)))
def test_intervals_can_be_removed_in_any_order(blocks):
    intervals, expected_blocks = IntervalSet(), set()
    for block in blocks:
        toggle = intervals.remove_interval if block in expected_blocks else intervals.add_interval
        toggle(3 * block, 3 * block + 3)
        expected_blocks ^= {block}
        expected = [n for n in range(40) if n // 3 in expected_blocks]
        assert [n for n in range(40) if n in intervals] == expected
        assert intervals.interval_count == sum(n - 1 not in expected for n in expected)
