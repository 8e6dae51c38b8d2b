"""An ordered parallel map with a bounded number of pending results."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def get_core_count() -> int:
    return os.process_cpu_count() or 1


WORKER_COUNT = min(get_core_count(), 8)  # each worker may hold a large decoded image


def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int = WORKER_COUNT
) -> Iterator[Result]:
    """Yield function(item) in order. Threads suffice, since decoders, OpenCV and ONNX Runtime release the GIL."""
    with ThreadPoolExecutor(worker_count) as pool:
        pending_futures: deque[Future[Result]] = deque()
        for item in items:
            pending_futures.append(pool.submit(function, item))
            if len(pending_futures) > worker_count + 1:
                yield pending_futures.popleft().result()
        while pending_futures:
            yield pending_futures.popleft().result()
