import threading

import pytest

from mrkmeans.core.kernels.parallel import map_parallel, use_thread_pool


def test_interrupt_cancels_pending_tasks():
    started_items, release_event = [], threading.Event()

    def generate_items():
        yield from range(3)
        raise KeyboardInterrupt

    with use_thread_pool(2):
        with pytest.raises(KeyboardInterrupt):
            list(map_parallel(lambda item: started_items.append(item) or release_event.wait(10), generate_items()))
        release_event.set()
    assert 2 not in started_items
