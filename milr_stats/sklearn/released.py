"""Classifiers that release 0.1.0 pickled, class by class. `saving/old_names.py` points here."""

from __future__ import annotations

from typing import Any

from milr_stats.likelihood.engine.kernel import InducingPoints, KernelMap
from milr_stats.sklearn import blend
from milr_stats.sklearn.base import Learnt
from milr_stats.sklearn.views import Compression, View


class Part:
    """Receives the attributes of any of the dataclasses that a blend was made of."""


class Member(tuple[Any, ...]):
    """Receives a view, a rule, alpha, the loss, the weight and the coefficients."""

    def __new__(cls, *fields: Any) -> Member:
        return super().__new__(cls, fields)


def converted(state: dict[str, Any]) -> dict[str, Any]:
    """Return a fitted classifier's attributes in their present form."""
    state = dict(state)
    old = state.pop("_blend").members
    views = {view: _view(view) for view, *_ in old}
    members = [blend.Member(views[view], *rest) for view, *rest in old]
    columns, sparse, positive_at = map(state.pop, ("_columns", "_sparse", "_positive_at"))
    del state["members_"]
    columns = None if columns is None else list(columns)
    return state | {"_learnt": Learnt.of(members, columns, bool(sparse), positive_at)}


def _view(old: Any) -> View:
    compression, kernel = old.compression, old.kernel
    if compression is not None:
        compression = Compression(compression.mean, compression.inverse_sd)
    if kernel is not None:
        points = kernel.inducing
        inducing = InducingPoints(points.centre, points.inverse_sd, points.points)
        kernel = KernelMap(inducing, kernel.length_scale, kernel.projection)
    return View(old.name, compression, old.scale, kernel)
