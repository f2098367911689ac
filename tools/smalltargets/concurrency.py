"""Thread pools sized to this process's cores."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue

from smalltargets.distributed import get_rank_core_count

_MAX_WORKER_COUNT = 8


def get_worker_count() -> int:
    return min(get_rank_core_count(), _MAX_WORKER_COUNT)


def map_concurrently[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int, read_ahead: int | None = None
) -> Iterator[Result]:
    """`map` on threads, in order. At most `read_ahead` items are pending: by default two for each worker."""
    with ThreadPoolExecutor(worker_count) as pool:
        yield from pool.map(function, items, buffersize=read_ahead or 2 * worker_count)


def map_eagerly[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int
) -> Generator[Result]:
    """`map_concurrently` for items that arrive over time: a thread reads them, so no result waits for a later item."""
    futures: SimpleQueue[Future[Result] | None] = SimpleQueue()
    slots, is_closed = threading.Semaphore(worker_count + 1), False

    def submit_items() -> None:
        try:
            for item in items:
                futures.put(pool.submit(function, item))
                slots.acquire()
                if is_closed:
                    break
        finally:
            futures.put(None)

    with ThreadPoolExecutor(worker_count) as pool, ThreadPoolExecutor(1) as reader:
        submission = reader.submit(submit_items)
        try:
            while future := futures.get():
                yield future.result()
                slots.release()
            submission.result()
        finally:
            is_closed = True
            slots.release()
