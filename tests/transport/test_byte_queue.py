from hypothesis import given
from hypothesis import strategies as st

from hitfinder.transport.byte_queue import ByteBoundedQueue


def make_queue(capacity_bytes, *sizes):
    """Return a queue with a message of two parts for each of `sizes`, in bytes."""
    queue = ByteBoundedQueue(capacity_bytes)
    for size in sizes:
        queue.append([memoryview(bytes(size // 2)), memoryview(bytes(size - size // 2))])
    return queue


def get_size(message):
    return sum(map(len, message))


@given(st.lists(st.integers(0, 5000), min_size=1))
def test_messages_leave_in_order_and_none_is_dropped(sizes):
    queue = make_queue(100, *sizes)
    assert (len(queue), get_size(queue.oldest)) == (len(sizes), sizes[0])
    assert [get_size(queue.pop_oldest()) for _ in sizes] == sizes
    assert len(queue) == 0


def test_a_queue_is_full_while_it_is_over_capacity():
    queue = make_queue(100_000, 40_000, 40_000, 40_000)
    assert queue.is_full
    queue.pop_oldest()
    assert not queue.is_full


def test_one_message_fits_whatever_its_size():
    assert not make_queue(100, 1_000_000).is_full


def test_empty_messages_fill_the_queue_too():
    assert make_queue(100_000, *[0] * 1000).is_full


def test_prepended_messages_keep_their_order_and_count_toward_the_capacity():
    queue = make_queue(100_000, 30_003, 30_004)
    queue.prepend_all(make_queue(100_000, 30_001, 30_002))
    assert [get_size(message) for message in queue] == [30_001, 30_002, 30_003, 30_004]
    assert queue.is_full
    queue.pop_oldest()
    assert not queue.is_full
