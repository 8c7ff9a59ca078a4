"""A count of the passes over the data, for a fit whose length is not known in advance."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

# Seconds after which a fit that was not asked either way shows that it is alive.
_LONG = 10
_counter: ContextVar[Any] = ContextVar("counter", default=None)


@contextmanager
def counting_passes(progress: bool | None) -> Iterator[None]:
    """Show the count while the body runs. With `progress=None` only a long fit does."""
    if progress is False:
        yield
        return
    with tqdm(desc="Fitting", unit=" passes", delay=0 if progress else _LONG) as counter:
        token = _counter.set(counter)
        try:
            yield
        finally:
            _counter.reset(token)


def count_pass() -> None:
    if (counter := _counter.get()) is not None:
        counter.update()
