"""Write docs/combinations.md from the table that drives the refusals. A test keeps them alike."""

from pathlib import Path

from milr_stats._compatibility import TRAITS

PAGE = Path(__file__).parents[1] / "combinations.md"
_HEAD = """\
# What works with what

Options combine freely, but for the combinations below. Each of those raises an error that gives its
reason, and that is both a `NotImplementedError` and a `ValueError`.

`python benchmarks/pairs.py` fits every other pair of options on every model, at a strong signal and
with parameters at their bounds. It checks that the slope is found, that p-values, intervals and
`anova()` agree, that effects and predictions have finite intervals, and that nothing else is
refused.
"""


def _named(task: str) -> str:
    in_words = task.startswith(("A ", "An ")) or "'s " in task
    return (
        task[0].lower() + task[1:]
        if task[:2] in ("A ", "An")
        else task
        if in_words
        else f"`{task}`"
    )


def page() -> str:
    parts = [_HEAD]
    for trait in TRAITS.values():
        tasks: dict[str, list[str]] = {}
        for refused, why in trait.refused.items():
            tasks.setdefault(why[0].upper() + why[1:], []).extend(map(_named, refused))
        rows = "".join(f"| {', '.join(names)} | {why} |\n" for why, names in tasks.items())
        title = trait.phrase[0].upper() + trait.phrase[1:]
        parts.append(f"## {title}\n\n| Refused | Why, and what to do |\n|---|---|\n{rows}")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
