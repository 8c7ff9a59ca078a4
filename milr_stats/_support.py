"""Small services that every layer uses."""

from __future__ import annotations

import importlib
import numbers
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import joblib
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

VERSION = "0.4.0"

Array: TypeAlias = NDArray[Any]
Seed: TypeAlias = int | np.random.Generator | np.random.RandomState | None

#: Cells up to which the library builds a dense design: 16 GB.
MOST_CELLS = 2_000_000_000

# The limits of the options that repeat a fit: far more than precision needs, and days of work.
_MOST_REPEATS = {"nrep": 1_000_000, "n_starts": 100_000, "n_alphas": 10_000, "n_repeats": 10_000}

_PACKAGE = str(Path(__file__).parent)


def generator(rng: Seed) -> np.random.Generator:
    """Return a generator; None is a fixed seed, so the same call gives the same result."""
    if isinstance(rng, np.random.RandomState):
        # Its bits cannot spawn streams, and NumPy 1.26 cannot wrap them at all.
        return np.random.default_rng(rng.randint(2**32, size=4, dtype=np.uint32))
    return np.random.default_rng(0 if rng is None else rng)


def warn(message: str, category: type[Warning]) -> None:
    """Warn, pointing at the caller's line however deep the library's stack is."""
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This feature needs {module.partition('.')[0]}. Install the extra "
            f'milr_stats[{extra}]; in a checkout that is: pip install ".[{extra}]"'
        ) from error


def listing(values: Iterable[Any], most: int = 8) -> str:
    """Quote a few values for a message."""
    items = list(values)
    shown = ", ".join(repr(v.item() if isinstance(v, np.generic) else v) for v in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def counted(count: float | np.number[Any], noun: str) -> str:
    """Write '1 bag' or '1,200 bags'."""
    return f"{count:,.10g} {noun}{'' if count == 1 else 's'}"


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    """Refuse an option that is not one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}={value!r} is not available; use one of {listing(choices, 20)}.")


def check_count(name: str, value: Any, least: int = 1) -> None:
    """Refuse an option that is not a whole number from `least` up to the limit for its name."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if int(value) > _MOST_REPEATS.get(name, value):
        raise ValueError(
            f"{name}={value:,} is past the limit of {_MOST_REPEATS[name]:,}. Lower it."
        )


def check_level(alpha: float) -> None:
    """Refuse a significance level outside (0, 1)."""
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1 (0.05 gives 95%), not {alpha!r}.")


def run_tasks(
    task: Callable[[Any], Any],
    inputs: Sequence[Any],
    *,
    n_jobs: int | None,
    progress: bool | None,
    title: str,
) -> list[Any]:
    """Run `task` on each input, in order."""
    try:
        jobs = joblib.Parallel(n_jobs=n_jobs, return_as="generator")
    except ValueError:
        # The multiprocessing backend returns all its results at once, and cannot send a closure.
        jobs, task = joblib.Parallel(n_jobs=n_jobs), joblib.wrap_non_picklable_objects(task)
    outputs = jobs(joblib.delayed(task)(item) for item in inputs)
    return list(with_progress(outputs, title, len(inputs), progress))


def with_progress(items: Iterable[Any], title: str, total: int, progress: bool | None) -> Any:
    """Show a bar while `items` are consumed. With `progress=None` only a slow run shows it."""
    return tqdm(items, title, total, disable=progress is False, delay=2 if progress is None else 0)
