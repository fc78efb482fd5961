"""Every notebook runs from top to bottom, in a process of its own.

The opening folder is left to a real Jupyter kernel, through nbmake.
"""

import os
import sys
from pathlib import Path

import nbformat
import pytest
from forking import context

NBS = Path(__file__).parents[1] / "nbs"
NOTEBOOKS = sorted(set(NBS.glob("[!._]*/*.ipynb")) - set(NBS.glob("00_start/*")))


def run_cells(path, log):
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    os.chdir(path.parent)
    sys.stdout = sys.stderr = log.open("w", encoding="utf-8", buffering=1)
    config = Config(HistoryManager={"enabled": False})
    shell = InteractiveShell.instance(config=config, colors="nocolor")
    shell.display_formatter.active_types = shell.display_formatter.format_types
    for cell in nbformat.read(path, 4).cells:
        if cell.cell_type == "code" and "skip-execution" not in cell.metadata.get("tags", []):
            if not shell.run_cell(cell.source).success:
                sys.exit(f"The cell {cell.id} failed.")


def outcome(path, folder):
    process = context.Process(target=run_cells, args=(path, folder / "log"))
    process.start()
    process.join()
    return process.exitcode, (folder / "log").read_text(encoding="utf-8")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_notebook_runs(path, tmp_path):
    status, log = outcome(path, tmp_path)
    assert status == 0 and "Traceback (most recent call last)" not in log, log[-4000:]


def test_a_failing_cell_is_noticed(tmp_path):
    cells = [nbformat.v4.new_code_cell(code) for code in ("x = 1", "assert x == 2, 'wrong'")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "bad.ipynb")
    status, log = outcome(tmp_path / "bad.ipynb", tmp_path)
    assert status == 1 and "AssertionError: wrong" in log
