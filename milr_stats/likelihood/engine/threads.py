"""Threads run over blocks while BLAS is held to one: small products slow down when split."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


class _Hold:
    """The limit is process-wide, so nested and concurrent users share one hold on it."""

    lock = threading.Lock()
    users = 0
    threads = 1
    limiter: Any = None


@contextmanager
def serial_blas() -> Iterator[int]:
    """Hold BLAS to one thread, and yield the number of threads that it was allowed."""
    with _Hold.lock:
        if _Hold.users == 0:
            _Hold.threads = max((pool.num_threads for pool in _blas().lib_controllers), default=1)
            _Hold.limiter = _blas().limit(limits=1)
        _Hold.users += 1
    try:
        yield _Hold.threads
    finally:
        with _Hold.lock:
            _Hold.users -= 1
            if _Hold.users == 0:
                _Hold.limiter.restore_original_limits()


def map_in_order(task: Callable[[Any], Any], items: Sequence[Any], threaded: bool) -> Iterator[Any]:
    """Yield task(item) in the items' order, so that sums do not depend on the thread count."""
    if len(items) == 1:
        yield task(items[0])
        return
    with serial_blas() as threads:
        if threads == 1 or not threaded:
            yield from map(task, items)
        else:
            with ThreadPoolExecutor(threads) as pool:
                yield from pool.map(task, items)
