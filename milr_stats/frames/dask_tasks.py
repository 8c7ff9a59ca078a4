"""The three things that the library asks of Dask."""

from __future__ import annotations

import sys
from asyncio import CancelledError
from collections.abc import Callable, Sequence
from typing import Any

from milr_stats._support import require


def on_each(task: Callable[[Any], Any], parts: Sequence[Any]) -> list[Any]:
    """Return a lazy task(part) for each lazy part."""
    lazy = require("dask", "dask").delayed(task, name="milr_stats", pure=False, traverse=False)
    return [lazy(part) for part in parts]


def computed(parts: Sequence[Any]) -> list[Any]:
    try:
        return list(require("dask", "dask").compute(*parts))
    except (Exception, CancelledError) as error:
        futures = (
            sys.modules["distributed"].futures_of(parts) if "distributed" in sys.modules else []
        )
        if any(future.client.status == "closed" for future in futures):
            raise RuntimeError(
                "This needs the model's rows, which were on a Dask cluster that has closed. Make "
                "the model again."
            ) from error
        raise


def persisted(parts: Sequence[Any]) -> list[Any]:
    return list(require("dask", "dask").persist(*parts))
