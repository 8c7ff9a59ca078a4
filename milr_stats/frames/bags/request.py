"""What the caller asks to have read: the keywords of a model, or those of a prediction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from milr_stats._support import check_choice, listing
from milr_stats.frames.bags.columns import ASSAY, BAGS, COLUMNS, DOMAINS, Column, Source
from milr_stats.frames.bags.labels import Response
from milr_stats.frames.bags.sample import Spec


@dataclass(frozen=True, eq=False)
class Request:
    """The `bags` and the `given` columns as the caller passed them.

    Without a `missing` policy, only whole bags may be dropped. New data have no `response`, and
    lose no rows: `missing` is then "mark".
    """

    bags: Any
    given: dict[Column, Any]
    response: Response | None = None
    missing: str | None = "mark"

    @classmethod
    def to_fit(
        cls,
        response: Response,
        bags: Any,
        missing: str | None = None,
        declared: Sequence[tuple[Column, Any]] = (),
        **keywords: Any,
    ) -> Request:
        """Take keywords of `COLUMNS`, and columns `declared` at run time with their values."""
        if missing is not None:
            check_choice("missing", missing, ("drop", "drop_bags", "raise"))
        _check_keywords(keywords, COLUMNS)
        if keywords.get("trials") is not None:
            if response.positive is not None:
                raise ValueError("With trials= the response counts successes; leave positive out.")
            response = Response("successes", domain=DOMAINS["successes"])
        assay = {name: 1.0 if keywords.get(name) is None else keywords[name] for name in ASSAY}
        exact = all(Source.of(COLUMNS[name], assay[name]).number == 1 for name in ASSAY)
        keywords |= dict.fromkeys(ASSAY) if exact else assay
        given = {COLUMNS[name]: value for name, value in keywords.items() if value is not None}
        return cls(bags, given | dict(declared), response, missing)

    @classmethod
    def to_predict(
        cls, spec: Spec, keywords: dict[str, Any], available: Any, singly: bool = False
    ) -> Request:
        """Fill the keywords in from how the fit was given them, and the `available` columns."""
        sources = spec.sources | ({} if spec.bags is None else {"bags": spec.bags})
        columns = {
            column.name: column
            for column in (BAGS, *COLUMNS.values(), *spec.declared)
            if column.prediction != "unused" and (column.always or column.name in sources)
        }
        _check_keywords(keywords, columns)
        values = {name: value for name, value in keywords.items() if value is not None}
        if any(name in values for name in ASSAY):
            if spec.multinomial:
                raise ValueError("sensitivity and specificity apply to binary models only.")
            sources = dict.fromkeys(ASSAY, Source(number=1.0)) | sources
        for name in ("bags", "counts") if singly else ():
            del columns[name]
        for name, source in sources.items():
            if name in values or name not in columns:
                continue
            if columns[name].prediction == "optional":
                if source.argument is not None and all(c in available for c in source.columns):
                    values[name] = source.argument
            elif source.argument is None:
                raise ValueError(
                    f"The fit was given {name} as values, so the new rows need theirs too: "
                    f"pass {name}=."
                )
            else:
                values[name] = source.argument
        # Half an assay is of no use.
        unread = () if all(name in values for name in ASSAY) else ASSAY
        given = {c: values[n] for n, c in columns.items() if n in values and n not in unread}
        return cls(given.pop(BAGS, None), given)

    def sources(self, available: Any) -> dict[str, Source]:
        """Say how each input was given, the bags among them."""
        given = ({} if self.bags is None else {BAGS: self.bags}) | self.given
        return {column.name: Source.of(column, value, available) for column, value in given.items()}

    def reserved(self, available: pd.Index) -> list[Any]:
        """Return the columns that serve as inputs, whether named or passed as a Series."""
        found = [name for source in self.sources(available).values() for name in source.columns]
        for value in (self.bags, *self.given.values()):
            found.extend(getattr(value, "columns", [getattr(value, "name", None)]))
        return [name for name in dict.fromkeys(filter(np.isscalar, found)) if name in available]


def _check_keywords(keywords: dict[str, Any], known: dict[str, Column]) -> None:
    if unknown := [name for name in keywords if name not in known]:
        raise TypeError(f"Unexpected keyword {listing(unknown)}; there are {listing(known, 20)}.")
