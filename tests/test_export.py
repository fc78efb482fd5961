"""The package is what the notebooks export, and they read in order."""

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import scit

ROOT = Path(__file__).parents[1]


def sources(root, pattern):
    return {str(p.relative_to(root)): p.read_text(encoding="utf-8") for p in root.glob(pattern)}


def test_the_export_is_in_sync_and_the_notebooks_are_clean(tmp_path):
    """Exports into a copy, so that the working tree is left alone."""
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs", ignore=shutil.ignore_patterns(".*"))
    (tmp_path / "scit").mkdir()
    for name in ("pyproject.toml", "scit/__init__.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    for command in ("nbdev-export", "nbdev-clean"):
        subprocess.run([Path(sys.executable).with_name(command)], cwd=tmp_path, check=True)
    for pattern in ("scit/**/*.py", "nbs/[!.]*/*.ipynb"):
        ours, fresh = sources(ROOT, pattern), sources(tmp_path, pattern)
        stale = [name for name in ours.keys() | fresh.keys() if ours.get(name) != fresh.get(name)]
        assert not stale, "run `make export`, and delete the module of a deleted notebook"


def place_of(notebook):
    """A notebook's place in the book. The second study comes just before the command line."""
    return notebook.removeprefix("nbs/").replace("addition/", "10_grids/99/")


def modules_used(code, modules):
    """The modules that some code reaches, by imports or through the package's top-level names."""
    names = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "scit":
            names.append(f"scit.{node.attr}")
    for name in names:
        parent, _, last = name.rpartition(".")
        if parent == "scit" and last in scit.__all__:
            yield getattr(scit, last).__module__
        else:
            yield name if name in modules else parent


def test_a_chapter_uses_only_earlier_ones_in_its_examples_too():
    places = {}
    for name, text in sources(ROOT, "scit/**/*.py").items():
        home = re.search(r"File to edit: [./]*(nbs/\S+\.ipynb)", text)
        if home:
            module = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            places[module] = place_of(home[1])
    assert len(places) > 30
    assert set(modules_used("import scit; scit.explain", places)) >= {"scit.questions.explaining"}

    ahead = set()
    for name, text in sources(ROOT, "nbs/[!.]*/*.ipynb").items():
        reads_the_whole_book = re.match("nbs/(00_start|experiments|findings)/", name)
        if reads_the_whole_book or Path(name).stem.startswith("00_"):
            continue
        for cell in json.loads(text)["cells"]:
            code = "".join(cell["source"]) if cell["cell_type"] == "code" else ""
            used = modules_used(code, places)
            ahead |= {(name, module) for module in used if places.get(module, "") > place_of(name)}
    assert not ahead, "\n".join(f"{name} uses {module}" for name, module in sorted(ahead))


def test_stored_outputs_hold_no_warning_widget_or_path():
    for name, text in sources(ROOT, "nbs/**/[!.]*.ipynb").items():
        if ".ipynb_checkpoints" not in name:
            outputs = json.dumps([cell.get("outputs") for cell in json.loads(text)["cells"]])
            found = re.search(r'"stderr"|jupyter\.widget|site-packages|(?<![\w+/])/tmp/', outputs)
            assert not found, f"{name} shows {found[0]}; run `make outputs NBS={name}`"
