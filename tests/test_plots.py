"""Figures put each number where its labels say, for one model or several, on honest scales."""

import io
import re
from dataclasses import replace
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.font_manager import findfont

import scit
from scit.basics import InputError
from scit.carrier_map import plot_carrier_map
from scit.collect import gather
from scit.plots import in_words, plot, plot_mechanism
from scit.plots.mechanism import plot_lens, plot_needs, plot_timeline
from scit.results import figures
from scit.study.style import chart

FIXTURES = Path(__file__).parent / "fixtures"


def stored(name):
    return pd.read_parquet(FIXTURES / "full-v1" / "tables" / f"{name}.parquet")


def distinct_rates(table, seed):
    """`table` in another order, with a rate of its own in every row."""
    rates = np.random.default_rng(seed).random(len(table))
    return table.assign(rate=rates, low=rates, high=rates).sample(frac=1, random_state=seed)


STACKINGS = {
    "by name": lambda tables: tables,
    "in the index": pd.concat,
    "column behind": lambda tables: pd.concat(t.assign(run=k) for k, t in tables.items()),
    "column in front": lambda tables: pd.concat(tables, names=["run"]).reset_index(0),
}


@pytest.mark.parametrize("stack", STACKINGS.values(), ids=STACKINGS)
def test_every_dot_of_several_models_is_in_its_own_row_and_panel(stack):
    tables = {
        "a": distinct_rates(stored("segments"), 0),
        "b": distinct_rates(stored("segments"), 1),
    }
    tables["b"] = tables["b"].query("segment != 'prompt prefix'")
    figure, drawn = plot("segments", stack(tables)), set()
    rows = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    for ax in figure.axes:
        model, _, state = ax.get_title().partition("\n")
        state = state.replace("\n", " ")
        for line in ax.lines:
            drawn |= {
                (model, state, rows[round(y)], line.get_label(), x) for x, y in line.get_xydata()
            }
    columns = ["state", "segment", "component", "rate"]
    listed = {name: in_words(table)[columns].to_numpy().tolist() for name, table in tables.items()}
    assert drawn == {(name, *row) for name, rows in listed.items() for row in rows}


def test_curves_of_several_models_are_never_joined():
    tables = {seed: distinct_rates(stored("windows"), seed) for seed in range(3)}
    figure = plot("windows", pd.concat(tables, names=["seed"]).reset_index(0))
    for ax, (seed, table) in zip(figure.axes, tables.items(), strict=True):
        assert ax.get_title() == f"seed {seed}" and len(ax.lines) == 2
        for line in ax.lines:
            own = table[in_words(table)["state"] == line.get_label()].sort_values("window")
            assert list(line.get_ydata()) == list(own["rate"])


def test_an_axis_may_be_named_like_a_column_of_the_table():
    table = stored("cross_template").rename(columns={"layers": "layers_result"})
    both = pd.concat({4: table, 8: table.assign(value=0.5)}, names=["layers"]).reset_index(0)
    (ax,) = plot("cross_template", both).axes
    assert [label.get_text() for label in ax.get_yticklabels()] == list(table["layers_result"])
    assert {line.get_label(): line.get_xdata()[0] for line in ax.lines}["layers 8"] == 0.5


@pytest.mark.parametrize("name", ["heads", "gradient_value", "layer_groups", "attention", "steps"])
def test_every_kind_of_figure_takes_several_models(name):
    figure = plot(name, {"$a": stored(name), "b": stored(name)})
    assert {ax.get_title().split("\n")[0] for ax in figure.axes} >= {r"\$a", "b"}


def test_stacks_that_cannot_be_told_apart_are_refused():
    twice = pd.concat([stored("windows")] * 2)
    with pytest.raises(InputError, match="no column tells them apart"):
        plot("windows", twice)
    with pytest.raises(InputError, match="draws one model"):
        plot_mechanism({"windows": twice.assign(model=np.repeat(["a", "b"], len(twice) // 2))})
    with pytest.raises(InputError, match="which this table lacks"):
        plot("segments", stored("windows"))


def test_noise_is_not_stretched_into_a_finding():
    table = stored("heads")
    quiet = table.assign(**{name: table[name] / 1e4 for name in ("screen", "margin")})
    quiet = quiet.assign(margin_low=quiet["margin"], margin_high=quiet["margin"])
    shades = []
    for one in (table, quiet):
        above, below, *_ = plot("heads", one).axes
        squares = above.collections[0]
        shades.append(abs(squares.norm(squares.get_array()) - 0.5).max())
        assert below.get_xlim()[1] >= 1
    assert shades[0] > 0.3 and shades[1] < 0.01


def test_a_figure_saved_by_its_user_has_no_type_3_font():
    plot("windows", stored("windows")).savefig(pdf := io.BytesIO(), format="pdf")
    assert b"/FontFile2" in pdf.getvalue() and b"/Type3" not in pdf.getvalue()


def test_the_carrier_map_names_a_grids_rows_by_its_axes():
    collected = pd.read_csv(FIXTURES / "grid-v1" / "tables" / "carrier_split.csv")
    for table in (gather(FIXTURES / "grid-v1").tables["carrier_split"], collected):
        axes = plot_carrier_map(table).axes
        labels = [[label.get_text() for label in ax.get_yticklabels()] for ax in axes]
        assert labels == [["tiny-latent-tail"], ["tiny-natural"]]
        assert [text.get_text() for text in axes[0].texts[:2]] == ["1.00", "0.81\N{EN DASH}1.00"]


def test_a_figure_says_what_was_patched_and_uses_no_code_name():
    figure = plot("sources", stored("sources"))
    assert "Patched: the latent values." in figure.texts[-1].get_text()
    assert not any("_" in label.get_text() for label in figure.axes[0].get_yticklabels())
    other = stored("sources").assign(patch="prompt kv")
    note = plot("sources", {"a": stored("sources"), "b": other}).texts[-1].get_text()
    assert "the latent values of a; the prompt cache of b" in note
    four = plot_mechanism({"sources": other, "windows": stored("windows")})
    assert "carrier" not in four.get_suptitle() and "prompt cache" in four.axes[1].get_title()


def test_the_timeline_gives_a_narrowed_part_its_own_rate():
    traced = scit.read_result(FIXTURES / "format-2" / "trace")
    parts = traced.tables["narrowing"].assign(found=True, rate=0.83)
    figure = plot_timeline(replace(traced, tables=traced.tables | {"narrowing": parts}))
    assert any(
        f"0.83 in {parts['part'].iloc[-1]}" in text.get_text() for text in figure.axes[0].texts
    )


def test_the_lens_frames_just_what_the_timeline_calls_unused():
    traced = scit.read_result(FIXTURES / "format-2" / "trace")
    lens, said = traced.tables["lens"], next(s for s in traced.explain() if "unused" in s)
    assert len(re.findall(r"(h|entry )\d", said)) == lens["unused"].sum()
    frames = sum(len(ax.patches) for ax in plot_lens(lens).axes)
    assert 0 < frames == lens["unused"].sum() < lens["readable"].sum()


def test_a_constant_vector_swapped_for_itself_gets_no_dot():
    used = scit.read_result(FIXTURES / "format-2" / "usage")
    paused = replace(used, about=used.about | {"model": {"latent": "pause, count 1"}})
    intervals = [len(plot_needs(one).axes[0].collections) for one in (used, paused)]
    assert intervals == [len(used.table), len(used.table) - 2]
    assert "Other vectors" in used.rates() and "Other vectors" not in paused.rates()
    assert "another problem's vectors" not in repr(paused) and "same vector" in repr(paused)


@pytest.mark.parametrize("cache", ["new", "damaged", "unwritable"])
def test_a_pdf_has_its_letters_whatever_the_state_of_the_font_cache(cache, tmp_path, monkeypatch):
    figure, (ax,) = chart("Plain")
    ax.set_xlabel("Жук")
    monkeypatch.setattr(matplotlib, "get_cachedir", lambda: str(tmp_path))
    if cache == "unwritable":
        (tmp_path / "scit-fonts").write_text("a file in the folder's place")
    if cache == "damaged":
        figures._small_copy.cache_clear()
        copy = figures._small_copy(Path(findfont("DejaVu Sans")))
        (tmp_path / "other" / "scit-fonts").mkdir(parents=True)
        (tmp_path / "other" / "scit-fonts" / copy.name).write_bytes(copy.read_bytes()[:200])
        monkeypatch.setattr(matplotlib, "get_cachedir", lambda: str(tmp_path / "other"))
    figures._small_copy.cache_clear()
    with matplotlib.rc_context({"pdf.compression": 0}):
        pdf = figures.figure_files(figure, ["pdf"])["pdf"]
    figures._small_copy.cache_clear()
    assert pdf.count(b"/FontFile2") == (2 if cache == "new" else 1) and b"/Type3" not in pdf
    assert all(f"<{ord(letter):04x}>".encode() in pdf for letter in "PlainЖук")
