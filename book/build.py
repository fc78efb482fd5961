"""Render the README, the manual, every notebook and an API reference into _site/, with nbdev.

nbdev would hide each exported cell behind its signature. Here the code is the text of the book, so
the pages are rendered from a copy without directives, and the signatures get a page of their own.
"""

import inspect
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

import nbformat
from nbformat.v4 import new_markdown_cell, new_notebook
from ruamel.yaml import YAML

import scit

ROOT = Path(__file__).parents[1]
PROJECT = """[project]
name = "scit"
version = "{}"

[tool.nbdev]
nbs_path = "pages"
doc_path = "_site"
custom_sidebar = true
"""


def copy_chapters(pages: Path) -> None:
    for path in ROOT.glob("nbs/[!._]*/*.ipynb"):
        notebook = nbformat.read(path, 4)
        for cell in notebook.cells:
            plain = re.sub(r"(?m)^#\| (export|default_exp).*\n?", "", cell.source)
            cell.source = plain.replace("README.md)", "index.md)")
        # nbdev keeps only the title and the summary of a first cell, so the rest gets its own.
        first = notebook.cells[0].source
        title = re.match(r".*\n*(> .*)?", first)[0]
        notebook.cells[:1] = map(new_markdown_cell, (title, first.removeprefix(title)))
        notebook.cells = [cell for cell in notebook.cells if cell.source.strip()]
        (copy := pages / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        nbformat.write(notebook, copy)


def copy_manual(pages: Path) -> None:
    (pages / "docs").mkdir()
    for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("nbs/*/*.md")]:
        title, _, text = path.read_text(encoding="utf-8").partition("\n")
        name = path.relative_to(ROOT).as_posix().replace("README", "index")
        text = f'---\ntitle: "{title.lstrip("# ")}"\n---\n{text.replace("README.md", "index.md")}'
        (pages / name).write_text(text, encoding="utf-8")
    for name in ("LICENSE", "CITATION.cff"):
        shutil.copy(ROOT / name, pages)
    shutil.copytree(ROOT / "docs" / "images", pages / "docs" / "images")


def public_names() -> dict[str, list[str]]:
    """The top-level names, and every function and class that the manual shows, by module."""
    manual = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("docs/*.md"))
    names = set(re.findall(r"\bscit\.(\w+(?:\.\w+)+)", manual))
    for module, imported in re.findall(r"from scit\.([\w.]+) import ([\w, ]+)", manual):
        names |= {f"{module}.{name.strip()}" for name in imported.split(",")}
    found = {"scit": list(scit.__all__)}
    for name in sorted(names):
        *path, last = name.split(".")
        home = reduce(getattr, path, scit)
        if inspect.ismodule(home) and hasattr(getattr(home, last), "__qualname__"):
            found.setdefault(home.__name__, []).append(last)
    return found


def entry(name: str, value: Any, depth: int = 3) -> str:
    """A signature and its docstring, and those of a class's public methods."""
    with suppress(ValueError):  # An exception class has no signature.
        call = re.sub(r"\b(?:\w+\.)+(?=[A-Z])", "", str(inspect.signature(value)))
        wrapped = textwrap.fill(name + call, 84, subsequent_indent="    ")
        text = (
            f"{'#' * depth} `{name}`\n\n```python\n{wrapped}\n```\n\n{inspect.getdoc(value) or ''}"
        )
        members = vars(value).items() if inspect.isclass(value) else ()
        methods = [
            (k, v) for k, v in members if inspect.isfunction(v) and v.__doc__ and k[0] != "_"
        ]
        return "\n\n".join([text, *(entry(f"{name}.{k}", v, 4) for k, v in methods)])
    return f"### `{name}`\n\n{value.__doc__}"


def write_reference(pages: Path) -> None:
    cells = [new_markdown_cell("# API reference\n\n> Every name that the manual shows.")]
    for module, names in public_names().items():
        cells.append(new_markdown_cell(f"## `{module}`"))
        cells += [new_markdown_cell(entry(n, getattr(sys.modules[module], n))) for n in names]
    kernel = {"name": "python3", "display_name": "python3", "language": "python"}
    nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": kernel}), pages / "api.ipynb")


def write_sidebar(pages: Path) -> None:
    def section(title: str, pattern: str) -> dict[str, object]:
        paths = sorted(pages.glob(pattern), key=lambda path: (path.stem != "index", path))
        return {"section": title, "contents": [p.relative_to(pages).as_posix() for p in paths]}

    folders = sorted(path.name for path in (pages / "nbs").iterdir())
    book = [section(name.split("_")[-1].capitalize(), f"nbs/{name}/*.*") for name in folders]
    contents = ["index.md", book[0], section("Manual", "docs/*.md"), "api.ipynb", *book[1:]]
    sidebar = {"contents": [*contents, "CHANGELOG.md"], "collapse-level": 1}
    YAML().dump({"website": {"sidebar": sidebar}}, pages / "sidebar.yml")


if __name__ == "__main__":
    if not shutil.which("quarto"):
        sys.exit("This needs Quarto: activate an environment with conda-forge's `quarto`.")
    with tempfile.TemporaryDirectory() as scratch:
        pages = Path(scratch, "pages")
        for step in (copy_chapters, copy_manual, write_reference, write_sidebar):
            step(pages)
        shutil.copy(ROOT / "book" / "_quarto.yml", pages)
        Path(scratch, "pyproject.toml").write_text(PROJECT.format(scit.__version__))
        subprocess.run([Path(sys.executable).with_name("nbdev-docs")], cwd=scratch, check=True)
        shutil.rmtree(ROOT / "_site", ignore_errors=True)
        shutil.move(Path(scratch, "_site"), ROOT / "_site")
    print(f"Open {ROOT / '_site' / 'index.html'}")
