"""Format 1 had a field for each input column; format 2 holds them by name."""

from __future__ import annotations

from milr_stats.saving.upgrades import TAG, Fields, mapping, record, upgrades

_COLUMNS = ("offset", "sensitivity", "specificity")


def _gathered(fields: Fields) -> Fields:
    found = {name: fields.pop(name) for name in _COLUMNS}
    return mapping({name: value for name, value in found.items() if value is not None})


@upgrades("Given")
def _source(fields: Fields) -> None:
    fields[TAG] = "Source"


@upgrades("Census")
def _data_summary(fields: Fields) -> None:
    fields[TAG] = "DataSummary"


@upgrades("Spec")
def _spec(fields: Fields) -> None:
    fields["sources"] = _gathered(fields)
    # A list of text ids was recorded as if it named columns.
    if fields["bags"] is not None and len(fields["bags"]["columns"]) > 1:
        fields["bags"] = record("Source")


@upgrades("Sample")
def _sample(fields: Fields) -> None:
    fields["columns"] = _gathered(fields)
    if (fields["weights"] != 1).any():
        fields["columns"]["items"].append(("freq_weights", fields["weights"]))


@upgrades("MILogit", "MIMNLogit", "MIGaussianProcess")
def _model(fields: Fields) -> None:
    fields["data_summary"] = fields.pop("census")
