"""The reports in a real browser: the pairs, the links, and the widths of a phone and a laptop."""

import base64
import re
import shutil
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree

import pytest

import scit
from scit.collect import collect
from scit.grid.cells import Cell, scratch_folder, store, write_manifest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")
FLAGS = "gpu quic background-networking component-update sync".split()
FIXTURES = Path(__file__).parent / "fixtures"
ATTACK = "<img src=x onerror=\"document.title='run'\"></script><b>&amp;"


@pytest.fixture(scope="module")
def natural():
    verdict = scit.diagnose(scit.load("tiny-natural"), "balls", n=32)
    pairs = verdict.pairs.copy()
    pairs.loc[pairs["pair"] == 5, "recipient"] += ATTACK
    return replace(verdict, pairs=pairs)


@pytest.fixture(scope="module")
def pages(natural, tmp_path_factory):
    """A grid with long labels, its cell with a no-call, and a page of each other kind."""
    out = tmp_path_factory.mktemp("pages")
    told = scit.explain(scit.load("tiny-chain"), n=24)
    account = scit.save_result(told, out / "explain")
    fewer = replace(told, trace=None, about=told.about | {"task": "chain[depth=2]"})
    axes = {"model": "a/long/path/to/some/checkpoint-2000" + ATTACK, "task": "balls[holdout=0.5]"}
    folder = out / "grid" / "cells"
    cells = [Cell("carrier", axes | {"seed": i}, {}, {}, f"{i}", folder / f"{i}") for i in (0, 1)]
    write_manifest(out / "grid", cells, {})
    with scratch_folder(cells[0]) as scratch:
        scit.save_result(natural, scratch)
        shutil.copy(min(FIXTURES.glob("grid-v1/cells/*/notebook.ipynb")), scratch)
        store(replace(cells[0], status="done"), scratch)
    return {
        "grid": collect(out / "grid"),
        "no call": folder / "0" / "report.html",
        "notebook": out / "grid" / "notebooks" / "0.html",
        "comparison": scit.compare([natural, FIXTURES / "format-2" / "solved"]).save(out / "two"),
        "accounts": scit.compare([told, fewer], ["first", "second" + ATTACK]).save(out / "both"),
        "full": scit.save_result(scit.read_result(FIXTURES / "full-v1"), out / "full"),
        "explain": account,
        **{part: account.parent / part / "report.html" for part in ("usage", "routes", "trace")},
    }


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    with api.sync_playwright() as playwright:
        flags = [f"--disable-{name}" for name in FLAGS]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def tab(browser):
    """A tab that is offline, and that must end with no error and no request for the network."""
    context, troubles = browser.new_context(offline=True), []
    page = context.new_page()
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("console", lambda note: note.type == "error" and troubles.append(note.text))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or troubles.append(r.url))
    yield page
    context.close()
    assert not troubles


def test_the_pair_browser_finds_each_failure(tab, pages, natural):
    rows = natural.rows.query("measure == 'prompt kv'").set_index("pair")
    missed = rows[~rows["decoded_win"].astype(bool)]
    tab.goto(pages["no call"].as_uri())
    assert tab.inner_text("#position") == "1 of 32" and tab.is_disabled("#previous")
    assert f"in writing ({32 - len(missed)} of 32)" in tab.inner_text("#patch option:checked")
    tab.select_option("#outcome", "no")
    for place, (pair, row) in enumerate(missed.iterrows(), 1):
        card = tab.locator(".example:visible")
        assert card.get_attribute("data-pair") == str(pair)
        _, before, after, expected = card.locator("tr.chosen td").all_inner_texts()
        own = natural.pairs.set_index("pair").loc[pair]
        assert before.endswith(own["answer_recipient"]) and after == row["decoded_text"]
        assert expected == own["answer_counterfactual"]
        assert tab.inner_text("#position") == f"{place} of {len(missed)}"
        if place < len(missed):
            tab.click("#next")
    assert len(missed) > 3 and tab.is_disabled("#next")


def test_a_prompt_is_searched_and_shown_as_text(tab, pages):
    tab.goto(pages["no call"].as_uri())
    tab.fill("#search", "ONERROR")
    assert tab.inner_text("#position") == "1 of 1" and tab.title() != "run"
    assert tab.locator(".example:visible .prompt").first.inner_text().endswith(ATTACK)
    tab.fill("#search", "no such text")
    assert (
        tab.inner_text("#position") == "None match" and not tab.locator(".example:visible").count()
    )


def test_every_link_leads_somewhere(tab, pages):
    for path in pages.values():
        tab.goto(path.as_uri())
        links = tab.eval_on_selector_all("a[href]", "links => links.map(link => link.href)")
        anchors = tab.eval_on_selector_all("[id]", "all => all.map(one => one.id)")
        assert links and len(set(anchors)) == len(anchors)
        for link in map(urlparse, links):
            assert link.scheme == "file" and Path(unquote(link.path)).is_file(), link
            assert not link.fragment or unquote(link.fragment) in anchors, link
        for figure in tab.locator(".exhibit:has(img)").all():
            offered = {words[:3] for words in figure.locator("a").all_text_contents()}
            assert "PDF" in offered and ("CSV" in offered or not figure.locator("table").count())


def test_a_grid_leads_to_its_cell_and_back(tab, pages):
    tab.goto(pages["grid"].as_uri())
    for words, name in [
        ("notebook", "notebook"),
        ("This cell's report", "no call"),
        ("← Grid", "grid"),
    ]:
        tab.get_by_role("link", name=words, exact=True).click()
        tab.wait_for_url(pages[name].as_uri())
    tab.goto(pages["notebook"].as_uri())
    assert tab.inner_text("h1") == "The carrier" and tab.locator(".output img").count()


WIDTHS = pytest.mark.parametrize(("width", "height"), [(390, 844), (1280, 800)])


@WIDTHS
def test_back_returns_to_the_same_misses(tab, pages, width, height):
    tab.set_viewport_size({"width": width, "height": height})
    tab.goto(pages["no call"].as_uri())
    tab.select_option("#outcome", "no")
    tab.click("#next")
    position = tab.inner_text("#position")
    tab.goto(pages["full"].as_uri())
    tab.go_back()
    assert (tab.input_value("#outcome"), tab.inner_text("#position")) == ("no", position)
    assert tab.locator(".example:visible tr.chosen").get_attribute("data-hit") == "no"


HIDDEN = """selector => [...document.querySelectorAll(selector)].filter(one => {
    const box = one.getBoundingClientRect();
    const frame = one.closest('.picture, .scroll, .output, main');
    return box.right > frame.getBoundingClientRect().right + 1 || one.naturalWidth === 0;
}).map(one => one.alt || one.textContent)"""
OPEN_ALL = """async () => {
    for (const folded of document.querySelectorAll('details')) folded.open = true;
    for (let frames = 0; frames < 3; frames++) await new Promise(requestAnimationFrame);
}"""


@WIDTHS
def test_nothing_that_matters_is_out_of_sight(tab, pages, width, height):
    tab.set_viewport_size({"width": width, "height": height})
    for name, path in pages.items():
        tab.goto(path.as_uri())
        if name != "notebook":
            first = tab.locator(".first img" if width > 900 else ".lead p").first.bounding_box()
            assert first["y"] + first["height"] < height, name
            tab.locator(".why").first.click()
            bar, target = (tab.locator(one).bounding_box() for one in (".top", ":target"))
            assert bar["y"] == 0 and bar["height"] <= target["y"] < height, name
        tab.evaluate(OPEN_ALL)
        assert tab.evaluate("document.documentElement.scrollWidth") <= width, name
        assert not tab.evaluate(HIDDEN, "img, td, th"), name
        scrolled = "all => all.filter(one => one.scrollWidth > one.clientWidth + 1).length"
        assert not tab.eval_on_selector_all(".scroll, .output", scrolled), name


def test_a_table_that_becomes_cards_names_each_value(tab, pages):
    tab.set_viewport_size({"width": 390, "height": 844})
    tab.goto(pages["grid"].as_uri())
    tab.evaluate(OPEN_ALL)
    cell = tab.locator('#figure-cells .cards td[data-name="prompt cache, written"]')
    assert cell.first.inner_text().startswith("0.")


@WIDTHS
def test_opening_the_numbers_leaves_their_figure_in_place(tab, pages, width, height):
    tab.set_viewport_size({"width": width, "height": height})
    tab.goto(pages["full"].as_uri())
    columns = set()
    for exhibit in tab.locator("#evidence .exhibit:has(.numbers)").all():
        exhibit.locator(".numbers summary").scroll_into_view_if_needed()
        before = exhibit.locator("img").bounding_box()
        exhibit.locator(".numbers summary").click()
        assert exhibit.locator("img").bounding_box() == before
        columns.add(before["x"])
    assert len(columns) == (2 if width > 900 else 1)


@WIDTHS
def test_the_chosen_patch_is_in_view_with_its_controls(tab, pages, width, height):
    tab.set_viewport_size({"width": width, "height": height})
    tab.goto(pages["no call"].as_uri() + "#examples")
    last = tab.locator("#patch option").last
    tab.select_option("#patch", last.get_attribute("value"))
    row = tab.locator(".picked tbody tr")
    assert last.inner_text().startswith(row.locator("td").first.inner_text())
    assert 0 < row.bounding_box()["y"] < height - row.bounding_box()["height"]


CLIPPED = """sources => sources.flatMap(source => {
    const bytes = Uint8Array.from(atob(source.src.split(",")[1]), sign => sign.charCodeAt(0));
    const text = new TextDecoder().decode(bytes).replace(/<style[^]*?<\\/style>/, "");
    const svg = new DOMParser().parseFromString(text, "image/svg+xml").documentElement;
    document.body.append(svg);
    const frame = svg.getBoundingClientRect();
    const outside = [...svg.querySelectorAll("text")].filter(label => {
        const box = label.getBoundingClientRect();
        return box.left < frame.left - 3 || box.right > frame.right + 3;
    });
    svg.remove();
    return outside.map(label => `${source.alt}: ${label.textContent}`);
})"""


def test_no_label_runs_off_its_figure(tab, pages):
    clipped = []
    for name in pages.keys() - {"notebook", "grid", "accounts"}:  # Those have hostile names.
        tab.goto(pages[name].as_uri())
        clipped += tab.eval_on_selector_all(".picture img", CLIPPED)
    assert not clipped


def labels_of(figure):
    """The text in an exhibit's picture."""
    svg = base64.b64decode(figure.locator("img").get_attribute("src").partition(",")[2])
    return " ".join(" ".join(ElementTree.fromstring(svg).itertext()).split())


@WIDTHS
def test_an_explanation_opens_with_its_account(tab, pages, width, height):
    tab.set_viewport_size({"width": width, "height": height})
    tab.goto(pages["explain"].as_uri())
    lead = tab.locator(".first .lead")
    box = lead.bounding_box()
    assert box["y"] + box["height"] < height
    parts = ["Usage", "Routes", "Verdict", "Trace"]
    assert lead.locator("nav a").all_inner_texts() == parts
    tops = [part.bounding_box()["y"] for part in tab.locator(".part").all()]
    assert tab.locator(".part .lead > .quiet").all_inner_texts() == parts and tops == sorted(tops)
    assert "v1 from start, op1" in tab.inner_text(".legend") and "h:" in tab.inner_text(".words")

    latex = (pages["explain"].parent / "explain.tex").read_text()
    shown = tab.locator("#paper tbody td:last-child").all_inner_texts()
    rates = re.findall(r"& (\d\.\d\d) \{\\scriptsize (\[.*?\])", latex)
    assert len(rates) > 12 and [" ".join(text.split()) for text in shown if text] == [
        " ".join(rate) for rate in rates
    ]


@WIDTHS
def test_compared_accounts_show_each_answer_above_its_rates(tab, pages, width, height):
    tab.set_viewport_size({"width": width, "height": height})
    tab.goto(pages["accounts"].as_uri())
    names = [text.strip() for text in tab.locator("#table td:first-child").all_inner_texts()]
    order = ["Usage", "Accuracy", "Routes", "op4 via latents", "Verdict", "Latent cache", "Trace"]
    assert [name for name in names if name in order] == order
    assert tab.locator("#table td", has_text="does not apply").is_visible()
    assert "feedback:" in tab.inner_text(".words")


def test_a_comparison_shows_the_rate_that_kept_a_call_from_being_made(tab, pages):
    tab.goto(pages["comparison"].as_uri())
    assert "Prompt cache, written" in tab.inner_text("#table")
    first = tab.inner_text(".first")
    assert "planted" in first and "The tasks differ" in first and "independent" not in first
    assert "Latent cache:" in tab.inner_text(".words")


def test_the_battery_says_what_it_patched_and_keeps_what_is_not_causal_behind(tab, pages):
    tab.goto(pages["full"].as_uri())
    for name in ("layer_blocks", "sources", "windows", "heads"):
        assert "Patched: the latent values" in labels_of(tab.locator(f"#figure-{name}")), name
    for name in ("fields", "probes", "logit_lens"):
        assert "Alice has {A} red balls" in labels_of(tab.locator(f"#figure-{name}")), name
    for figure in tab.locator("#battery .exhibit").all():
        assert not re.search("[a-z]_[a-z]|oracle|recipient", labels_of(figure))
    assert tab.locator("section").last.get_attribute("id") == "non-causal"
    assert tab.is_visible("#figure-corruption") and not tab.is_visible("#figure-probes")


def test_a_no_call_is_not_drawn_as_a_carrier(tab, pages):
    tab.goto(pages["no call"].as_uri())
    assert not any("carrier" in labels_of(one) for one in tab.locator(".exhibit:has(img)").all())
