"""Decoding on threads.

Pillow releases the GIL, and threads need no pickling, no start method and no copy of the data.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_batches(
    work: Callable[[T], R], batches: Iterable[Iterable[T]], workers: int, ahead: int
) -> Iterator[list[R]]:
    """Apply `work` to every item, and yield the results batch by batch, in order.

    While the caller uses one batch, `ahead` more are under way. With no workers, the calling
    thread does the work.
    """
    if workers == 0:
        for batch in batches:
            yield [work(item) for item in batch]
        return
    pending: deque[list[Future[R]]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for batch in batches:
            pending.append([pool.submit(work, item) for item in batch])
            if len(pending) > ahead:
                yield [future.result() for future in pending.popleft()]
        while pending:
            yield [future.result() for future in pending.popleft()]
    finally:
        pool.shutdown(cancel_futures=True)


def chunks(count: int, size: int) -> list[range]:
    """Return the positions up to `count`, cut into batches of `size`. The last may be shorter."""
    return [range(start, min(start + size, count)) for start in range(0, count, size)]
