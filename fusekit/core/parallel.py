"""Thread-based parallelism. Decoding, OCR and torch all release the GIL."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import batched, chain, islice

from fusekit.core.console import progress
from fusekit.core.errors import ConfigError

_thread_state = threading.local()


def cores() -> int:
    """Return the number of usable cores: `FUSEKIT_CORES` or the CPU quota, divided among torchrun's ranks."""
    from loky import cpu_count

    core_count = os.environ.get("FUSEKIT_CORES") or str(cpu_count())
    if not (core_count.isdecimal() and int(core_count)):
        raise ConfigError(f'FUSEKIT_CORES is "{core_count}". It must be a whole number, 1 or more.')
    return max(1, int(core_count) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def limit_torch_threads() -> None:
    """Limit torch to one intra-op thread in the calling thread, if torch is imported."""
    if torch := sys.modules.get("torch"):
        # The first call in a thread applies the process-wide count, so it must precede ours.
        torch.get_num_threads()
        torch.set_num_threads(1)


def _initialize_worker() -> None:
    limit_torch_threads()
    _thread_state.is_worker = True


@contextmanager
def mark_cores_busy(are_busy: bool) -> Iterator[None]:
    """If `are_busy`, make `map_parallel` sequential in the calling thread for the duration of the context."""
    _thread_state.is_worker = are_busy
    try:
        yield
    finally:
        _thread_state.is_worker = False


def map_parallel[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int | None = None
) -> Iterator[R]:
    """Yield `function(item)` in order, computed by `thread_count` threads with bounded prefetching.

    A worker processes a whole item on one core, which avoids oversubscription for any mix of decoding,
    OCR and inference. A single item runs in the caller and may use all cores. Nested calls are sequential.
    """
    iterator = iter(items)
    first_items = list(islice(iterator, 2))
    if len(first_items) < 2 or getattr(_thread_state, "is_worker", False):
        yield from map(function, chain(first_items, iterator))
        return
    thread_count = thread_count or cores()
    torch = sys.modules.get("torch")
    torch_threads = torch.get_num_threads() if torch else 0
    pool = ThreadPoolExecutor(thread_count, initializer=_initialize_worker)
    pending: deque[Future[R]] = deque()
    try:
        for item in chain(first_items, iterator):
            pending.append(pool.submit(function, item))
            if len(pending) > 3 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        if torch:
            torch.set_num_threads(torch_threads)


def map_chunked[T, R](function: Callable[[T], R], items: Sequence[T], chunk_size: int, title: str) -> list[R]:
    """Apply `function` to `items` in parallel tasks of `chunk_size`, with a progress bar named `title`."""
    chunks = map_parallel(lambda chunk: list(map(function, chunk)), batched(items, chunk_size))
    return list(progress(chain.from_iterable(chunks), title, len(items)))
