"""Users' text as LaTeX that pdfLaTeX compiles without packages."""

from __future__ import annotations

import re
import unicodedata

_TEXT = (
    {sign: "\\" + sign for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    # After a row's closing \\, a bracket or a star would be read as its option.
    | {"[": "{[}", "]": "{]}", "*": "{*}", "\n": " "}
    # Thin and narrow spaces, as in "1 000".
    | dict.fromkeys("\u2007\u2009\u200a\u202f", r"\,")
)


def _commands(signs: str, names: str) -> dict[str, str]:
    return {sign: "\\" + name for sign, name in zip(signs, names.split(), strict=True)}


_MATHEMATICS = (
    _commands("≤≥⩽⩾≦≧≠≈∼≡∞√∑∈", "leq geq leq geq leq geq neq approx sim equiv infty surd sum in")
    | _commands("±∓×÷·⋅∙∆", "pm mp times div cdot cdot cdot Delta")
    | _commands("→←↔↑↓⇒", "rightarrow leftarrow leftrightarrow uparrow downarrow Rightarrow")
    | _commands("αβγδεζηθικλμµ", "alpha beta gamma delta varepsilon zeta eta theta iota kappa "
                "lambda mu mu")
    | _commands("νξπρςστυφϕχψω", "nu xi pi rho varsigma sigma tau upsilon varphi phi chi psi omega")
    | _commands("ΓΔΘΛΞΠΣΥΦΨΩ", "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega")
    # The other Greek letters have Latin shapes.
    | {a: rf"\mathrm{{{b}}}" for a, b in zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True)}
    | {a: "^" + b for a, b in zip("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻", "0123456789+-", strict=True)}
    | {a: "_" + b for a, b in zip("₀₁₂₃₄₅₆₇₈₉₊₋", "0123456789+-", strict=True)}
    | {"−": "-", "′": "'", "″": "''", "°": r"^\circ"}
)  # fmt: skip
_ESCAPES = str.maketrans(_TEXT | {sign: f"${code}$" for sign, code in _MATHEMATICS.items()})


def latex(text: str) -> str:
    """Escape `text`. Accented Latin letters stay, composed, as LaTeX reads those itself."""
    return re.sub("-(?=-)", "-{}", unicodedata.normalize("NFC", text).translate(_ESCAPES))
