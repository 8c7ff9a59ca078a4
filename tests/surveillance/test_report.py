"""The formatted table, and its exports."""

import csv
import io

import pytest

from milr_stats import pooled_prevalence, prevalence_report

LABELS = ["<b>50% & $_", '=HYPERLINK("x")']


@pytest.fixture
def rates():
    data = {"@site": LABELS, "x": [3, 0]}
    return pooled_prevalence(data, "x", 7, n_pools=24, by="@site")


def test_a_row_has_the_counts_and_both_rates(rates):
    report = prevalence_report(rates, per=1000)
    assert report.index.equals(rates.index)
    # PooledInfRate gives 18.5 (4.9 to 49.8); the bound at no positives is 1 − 0.025^(1/168).
    assert report.to_numpy().tolist() == [
        ["24", "168", "3", "17.9", "18.5 (4.9 to 49.8)"],
        ["24", "168", "0", "0.0", "0.0 (0.0 to 21.7)"],
    ]
    assert list(report)[3:] == ["MIR per 1,000", "Prevalence per 1,000 (95% CI)"]
    assert prevalence_report(rates, per=100).iloc[0, -1] == "1.85 (0.49 to 4.98)"


def test_a_small_rate_is_not_rounded_to_zero():
    rates = pooled_prevalence({"x": [1]}, "x", 50, n_pools=1000, alpha=0.1)
    report = prevalence_report(rates)
    assert report.iloc[0, 3] == "0.02" and "90% CI" in report.columns[4]


def test_saturated_clusters_are_shown():
    rates = pooled_prevalence({"x": [4, 0, 1]}, "x", 50, n_pools=4, cluster=[[1, 2, 3]])
    assert prevalence_report(rates)["Saturated clusters"].item() == "1"


@pytest.mark.parametrize("handle", [lambda t: t, lambda t: t.reset_index().iloc[::-1]])
def test_labels_stay_text_in_exports(rates, handle):
    report = handle(prevalence_report(rates))
    cells = {cell for row in csv.reader(io.StringIO(report.to_csv())) for cell in row}
    assert {"'@site", LABELS[0], "'" + LABELS[1]} <= cells
    assert "<b>" not in report.to_html()
    pytest.importorskip("jinja2")
    assert r"\textless{}b\textgreater{}50\% \& \$\_" in report.to_latex()
    assert r"(95\% CI)" in report.to_latex(escape=True)


def test_what_is_no_table_of_proportions_is_refused(rates):
    with pytest.raises(ValueError, match="individuals"):
        prevalence_report(rates.iloc[:, 3:])
    with pytest.raises(ValueError, match="unscaled"):
        prevalence_report(rates.assign(prevalence=1000 * rates["prevalence"]))
    with pytest.raises(ValueError, match="per must be"):
        prevalence_report(rates, per=0)
