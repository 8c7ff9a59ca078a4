"""Format 1 knew only logits of classes. Format 2 names a model's family and lays out its vector."""

from __future__ import annotations

from milr_stats.saving.upgrades import Fields, mapping, record, upgrades


def _family_and_parameters(fields: Fields) -> None:
    classes = fields["spec"]["classes"]
    size = len(classes["labels"])
    fields["family"] = record("Binomial") if classes["binary"] else record("Multinomial", size=size)
    fields["parameters"] = record("Parameters", basis=fields.pop("basis"), n_logits=size - 1)


@upgrades("Predictor")
def _predictor(fields: Fields) -> None:
    _family_and_parameters(fields)
    fields["marks_ties"] = False


@upgrades("Moments")
def _moments(fields: Fields) -> None:
    fields["n_instances"] = fields["n_rows"]


@upgrades("MILogit", "MIMNLogit", "MIGaussianProcess")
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
