"""The manual's code runs, its links lead somewhere, and its verdict is a real one."""

import re
from pathlib import Path

import nbformat
import pytest

from scit.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def run(page):
    names = {}
    for block in blocks(page, "python"):
        exec(block, names)
    return names


def test_the_readmes_code_finds_the_planted_carrier():
    names = run("README.md")
    assert (names["verdict"].segment, names["verdict"].component) == ("latent", "v")
    assert names["rows"]["target_win"].mean() > 0.95


def test_the_readmes_account_is_what_scit_explain_prints(capsys):
    assert main(["explain"]) == 0
    [shown], printed = blocks("README.md", "text"), capsys.readouterr().out.splitlines()
    assert not set(shown.splitlines()) - {"..."} - set(printed)


def test_the_manual_gets_a_figure_and_a_latex_table():
    table = run("docs/results.md")["table"].set_index(["segment", "component", "state"])
    rate = table.loc[("latent tail", "V", "cache only"), "rate"]
    assert rate > 0.95
    assert Path("split.pdf").read_bytes().startswith(b"%PDF")
    assert f"latent tail & V & cache only & 64 & {rate:.3f}" in Path("split.tex").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("folder", sorted(ROOT.glob("nbs/[!._]*/")), ids=lambda path: path.name)
def test_a_folders_opening_page_leads_to_every_chapter_and_no_link_is_broken(folder):
    pages = {path: path.read_text("utf-8") for path in folder.glob("*.md")}
    for path in sorted(folder.glob("*.ipynb")):
        cells = nbformat.read(path, 4).cells
        pages[path] = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    opening, *chapters = pages
    assert not [path.name for path in chapters if f"({path.name})" not in pages[opening]]
    for page, text in pages.items():
        for file in re.findall(r"\]\((?!http)([^)#\s]+\.(?:ipynb|md|py))[^)]*\)", text):
            assert (folder / file).exists(), f"{page.name} links to {file}"
