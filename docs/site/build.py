"""Build the manual into build/docs/html. Any warning fails the build.

The README, the pages in docs/, the examples' output and the reference are first gathered in
build/docs/source, so that the Markdown stays readable as it is in the repository.
"""

import os
import re
import shutil
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from example_pages import folder_of
from reference import reference_pages
from sphinx.cmd.build import build_main

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILD = ROOT / "build" / "docs"
SOURCE = BUILD / "source"
README, EXAMPLES = ROOT / "README.md", ROOT / "examples"
LINK = re.compile(r"(?<=\]\()[^)#:\s]+(?=[)#])")


def main() -> int:
    # From nothing, since Sphinx does not repeat the warnings of a page that it has cached.
    shutil.rmtree(BUILD, ignore_errors=True)
    pages = in_readme_order(
        [*(ROOT / "docs").glob("*.md"), ROOT / "data" / "README.md", ROOT / "CHANGELOG.md"]
    )
    examples = sorted(EXAMPLES.glob("*.py"))
    reference = SOURCE / "reference"

    contents = toctree([*map(place, pages), place(EXAMPLES), reference / "index.rst"], ":hidden:")
    write(place(README), relinked(README) + contents)
    for page in pages:
        write(place(page), relinked(page))
    write(place(EXAMPLES), "# Examples\n" + toctree([*map(place, examples)], ":maxdepth: 1"))
    for example in examples:
        shutil.copytree(folder_of(example), place(example).parent, dirs_exist_ok=True)
    for name, text in reference_pages().items():
        write(reference / f"{name}.rst", text)

    options = ["--fail-on-warning", "--quiet", "--conf-dir", HERE, "--doctree-dir", BUILD / "cache"]
    failed = build_main([*map(str, [*options, SOURCE, BUILD / "html"])])
    print(
        "Sphinx gave warnings." if failed else f"The manual is at {BUILD / 'html' / 'index.html'}"
    )
    return failed


def in_readme_order(pages: list[Path]) -> list[Path]:
    """Order the pages as the README last mentions them, which is in its table of pages."""
    text = README.read_text(encoding="utf-8")
    position = {page: text.rfind(page.relative_to(ROOT).as_posix()) for page in pages}
    return sorted(pages, key=lambda page: (position[page] < 0, position[page], page))


def place(file: Path) -> Path:
    """Return the page that stands for a file of the repository, or else the file itself."""
    if file in (README, EXAMPLES):
        return SOURCE / ("index.md" if file == README else "examples/index.md")
    if file.suffix == ".md" or (file.parent == EXAMPLES and file.suffix == ".py"):
        return SOURCE / file.relative_to(ROOT).with_suffix(".md")
    return file


def relinked(page: Path) -> str:
    def target(link: re.Match[str]) -> str:
        file = (page.parent / link[0]).resolve()
        if not file.exists():  # code such as f[0](x), or a broken link for Sphinx to report
            return link[0]
        return Path(os.path.relpath(place(file), place(page).parent)).as_posix()

    return LINK.sub(target, page.read_text(encoding="utf-8"))


def toctree(pages: list[Path], option: str) -> str:
    names = [f"/{page.relative_to(SOURCE).with_suffix('').as_posix()}" for page in pages]
    return "\n".join(["", "```{toctree}", option, *names, "```", ""])


def write(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    plt.switch_backend("Agg")
    sys.exit(main())
