"""Every table that is offered for a paper is typeset, with its caption, within a page's width."""

import shutil
import subprocess
from pathlib import Path

import pytest

import scit
from scit.collect import collect

STORED = Path(__file__).parent / "fixtures" / "format-2"
pytestmark = pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")


def typeset(tables, folder):
    """LaTeX's log for a paper that inputs these files, each under the caption that it supplies."""
    parts = [r"\documentclass{article}\usepackage{booktabs}\textwidth=5.5in\begin{document}"]
    for path in tables:
        comments = [line[2:] for line in path.read_text().splitlines() if line.startswith("% ")]
        table = rf"\noindent\input{{{path}}}"
        if comments:
            assert comments[1].startswith(r"\caption")
            table = "\n".join([r"\begin{table}[p]", table, *comments[1:], r"\end{table}"])
        parts += [table, r"\clearpage"]
    (folder / "paper.tex").write_text("\n".join([*parts, r"\end{document}"]))
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert run.returncode == 0, run.stdout[-1500:]
    return run.stdout


def test_comparisons_fit_whatever_their_names(tmp_path):
    names = [r"[50%] \input{x} & $_^", "SIM-CoT with six latents, seed 1", "Δ-CoT → é, β=1"]
    scit.compare([STORED / name for name in ("verdict", "solved", "full")], names).save(tmp_path)
    assert "Overfull \\hbox" not in typeset([tmp_path / "comparison.tex"], tmp_path)


def test_every_table_of_a_grid_fits(tmp_path):
    shutil.copytree(STORED / "grid", tmp_path / "grid")
    tables = sorted(collect(tmp_path / "grid").parent.rglob("*.tex"))
    assert len(tables) > 12 and "Overfull \\hbox" not in typeset(tables, tmp_path)
