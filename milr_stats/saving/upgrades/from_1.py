"""Format 1 knew only logits of classes, and had a field for each input column.

Format 2 names a model's family, lays out its vector, and holds the columns by name.
"""

from __future__ import annotations

from milr_stats.saving.upgrades import TAG, Fields, mapping, record, upgrades

_COLUMNS = ("offset", "sensitivity", "specificity")


def _gathered(fields: Fields) -> Fields:
    found = {name: fields.pop(name) for name in _COLUMNS}
    return mapping({name: value for name, value in found.items() if value is not None})


@upgrades(1, "Given")
def _source(fields: Fields) -> None:
    fields[TAG] = "Source"


@upgrades(1, "Census")
def _data_summary(fields: Fields) -> None:
    fields[TAG] = "DataSummary"


@upgrades(1, "Spec")
def _spec(fields: Fields) -> None:
    fields["sources"] = _gathered(fields)
    # A list of text ids was recorded as if it named columns.
    if fields["bags"] is not None and len(fields["bags"]["columns"]) > 1:
        fields["bags"] = record("Source")


@upgrades(1, "Sample")
def _sample(fields: Fields) -> None:
    fields["columns"] = _gathered(fields)
    if (fields["weights"] != 1).any():
        fields["columns"]["items"].append(("freq_weights", fields["weights"]))


@upgrades(1, "MILogit", "MIMNLogit", "MIGaussianProcess")
def _census(fields: Fields) -> None:
    fields["data_summary"] = fields.pop("census")


@upgrades(1, "Predictor")
def _family_and_parameters(fields: Fields) -> None:
    classes = fields["spec"]["classes"]
    size = len(classes["labels"])
    fields["family"] = record("Binomial") if classes["binary"] else record("Multinomial", size=size)
    fields["parameters"] = record("Parameters", basis=fields.pop("basis"), n_logits=size - 1)


@upgrades(1, "Moments")
def _moments(fields: Fields) -> None:
    fields["n_instances"] = fields["n_rows"]


@upgrades(1, "MILogit", "MIMNLogit", "MIGaussianProcess")
def _model(fields: Fields) -> None:
    _family_and_parameters(fields)
    known = {name: fields.pop(name, None) for name in ("k_constant", "fingerprint")}
    if known["k_constant"] is None:
        known["k_constant"] = int(fields["parameters"]["basis"]["intercept"] is not None)
    names = ("spec", "data_summary", "rule", "family", "parameters", "moments", "rows")
    fields["setup"] = record(
        "Setup",
        **{name: fields.pop(name) for name in names},
        known=mapping({name: value for name, value in known.items() if value is not None}),
    )
