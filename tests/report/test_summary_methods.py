"""What the two summaries inherit from statsmodels."""

import pandas as pd
import pytest
from statsmodels.iolib.table import SimpleTable


def exports(summary):
    return summary.as_text(), summary.as_html(), summary.as_latex(), summary.as_csv()


def test_additions_to_summary2_are_shown_and_escaped(fit):
    summary = fit.summary2()
    summary.add_dict({"Site": "<north>", "Ratio": 0.123456, "Runs": 7})
    summary.add_array([[1.5, 2.25, 3]], float_format="%.1f")
    summary.add_df(pd.DataFrame({"kind": ["oak"], 2: [41]}, ["row"]))
    summary.add_text("A note")
    summary.add_title("Mine")
    for text in exports(summary):
        assert all(part in text for part in ("north", "0.1235", "2.2", "oak", "A note", "Mine"))
        assert "41.0000" not in text
    assert "<north>" not in summary.as_html()


def test_additions_to_summary_are_shown_and_escaped(fit):
    summary = fit.summary()
    summary.add_table_params(fit, xname=[f"<b{at}>" for at in range(len(fit.params))], use_t=False)
    summary.add_table_2cols(fit, "More", [("Site:", ["north"])], [("Runs:", ["seven"])])
    summary.tables.append(SimpleTable([["oak"]], ["kind"], ["row"]))
    summary.add_extra_txt(["A note"])
    for text in exports(summary):
        assert all(part in text for part in ("b0", "More", "north", "seven", "oak", "A note"))
    assert "<b0>" not in summary.as_html()


def test_a_label_makes_a_numbered_table(fit):
    text = fit.summary2(title="5% of it").as_latex(label="tab:my_fit")
    assert text.startswith(r"\begin{table}\caption{5\% of it}\label{tab:my_fit}")
    assert text.count("of it") == text.count(r"\end{table}") == 1
    with pytest.raises(ValueError, match="no LaTeX label"):
        fit.summary().as_latex(label="}")
