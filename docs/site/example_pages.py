"""Run an example, and write its page: the docstring, the code, what it prints and what it draws.

The tests run each example through this, so `make docs` after `make test` need not run it again.
"""

import ast
import contextlib
import io
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

ROOT = Path(__file__).resolve().parents[2]
PAGES = ROOT / "build" / "examples"


def run(script: Path) -> dict[str, Any]:
    """Write the page and its figures to a folder of their own, and return the example's names."""
    source = script.read_text(encoding="utf-8")
    tree = ast.parse(source)
    if not (docstring := ast.get_docstring(tree)):
        sys.exit(f"{script} needs a docstring, whose first line is the title of its page.")
    title, _, introduction = docstring.partition("\n")
    code = "\n".join(source.split("\n")[tree.body[0].end_lineno :]).strip()
    shutil.rmtree(folder := PAGES / script.stem, ignore_errors=True)
    folder.mkdir(parents=True)

    plt.close("all")
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        contextlib.redirect_stdout(printed := io.StringIO()),
    ):
        names = runpy.run_path(str(script), run_name="__main__")
    parts = [
        f"# {title.removesuffix('.')}",
        introduction,
        f"This is `examples/{script.name}`.",
        f"```python\n{code}\n```",
        f"```text\n{printed.getvalue()}```",
    ]
    for number in plt.get_fignums():
        plt.figure(number).savefig(image := folder / f"{script.stem}_{number}.png", dpi=130)
        parts.append(f"![Figure {number} of the example]({image.name})")
    plt.close("all")
    (folder / f"{script.stem}.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    return names


def folder_of(script: Path) -> Path:
    """Return the folder of an example's page, which is written again if any code is newer."""
    page = PAGES / script.stem / f"{script.stem}.md"
    newest = max(file.stat().st_mtime for file in [script, *(ROOT / "milr_stats").rglob("*.py")])
    if not page.exists() or page.stat().st_mtime < newest:
        run(script)
    return page.parent
