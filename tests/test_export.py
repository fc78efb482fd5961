"""The package is what the notebooks export, and they read in order."""

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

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


def test_a_notebook_imports_only_earlier_ones():
    places = {}
    for name, text in sources(ROOT, "scit/**/*.py").items():
        if home := re.search(r"File to edit: [./]*nbs/(\S+)\.ipynb", text):
            place = home[1].replace("addition", "10_grids/99")  # just before the command line
            places[name.removesuffix(".py").replace("/", ".")] = place
    assert len(places) > 30
    for module, place in places.items():
        tree = ast.parse((ROOT / f"{module.replace('.', '/')}.py").read_text(encoding="utf-8"))
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)):
            parent = module.split(".")[: -node.level] if node.level else []
            imported = ".".join([*parent, node.module or ""])
            home = places.get(imported) or places.get(f"{imported}.__init__", "")
            assert home < place, f"{module} imports {imported}"


def test_stored_outputs_hold_no_warning_widget_or_path():
    for name, text in sources(ROOT, "nbs/**/[!.]*.ipynb").items():
        if ".ipynb_checkpoints" not in name:
            outputs = json.dumps([cell.get("outputs") for cell in json.loads(text)["cells"]])
            found = re.search(r'"stderr"|jupyter\.widget|site-packages|(?<![\w+/])/tmp/', outputs)
            assert not found, f"{name} shows {found[0]}; run `make outputs NBS={name}`"
