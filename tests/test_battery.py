"""The battery against answers known beforehand: blind models, the plain reference, hand sums."""

import importlib
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import fields, replace
from functools import cache
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import reference
import torch

from scit import InputError, Pair, Patch, diagnose, load, make_pairs
from scit.basics import NotApplicable
from scit.battery import EXPERIMENTS, Chart, Experiment, chart_of, chosen, run_battery
from scit.controls import decoded_controls, source_controls, summarise_replies
from scit.corruption import corruption_scan
from scit.engine import Engine
from scit.engine.summaries import mean_of, measure, spaced, summarise, swapped
from scit.geometry import cross_template_geometry, difference_ranks, gap_terms
from scit.heads import head_pareto, head_scan, rank_heads, sites_of
from scit.localization import (
    block_scan,
    group_scan,
    segment_split,
    step_scan,
    stop_split,
    suffix_windows,
)
from scit.models import Blind
from scit.models.scratch import scratch_model
from scit.narrowing import narrow, staircase
from scit.pairs import Source, complete
from scit.pairs.tasks import get_task
from scit.plots import plot, plot_mechanism
from scit.probes import mean_entries, probe_directions, probe_scan, r_squared_terms
from scit.readout import gradient_times_value, lens_tokens, logit_lens, readout_attention
from scit.results.upgrading import upgraded_table
from scit.routing import field_corruption, field_routing, readout_stages, time_scan, truncation
from scit.study.cache_pictures import patch_entries

PAIRS = make_pairs("balls", 8, seed=3)
SELECTION = make_pairs("balls", 6, seed=4, exclude=PAIRS)
VALUES, PROMPT = Patch(component="v"), Patch(segment="prompt")
SITE, FEW = (1, 1), PAIRS[:3]


@cache
def untrained(architecture="llama"):
    """Three layers, four steps, and weights large enough for every patch to matter."""
    torch.manual_seed(0)
    texts = [text for task in ("balls", "books", "coins") for text in get_task(task).texts()]
    grouped = {} if architecture == "gpt2" else {"num_key_value_heads": 2}
    model = scratch_model(
        texts,
        architecture=architecture,
        layers=3,
        width=32,
        steps=4,
        initializer_range=0.2,
        **grouped,
    )
    return replace(model, format=replace(model.format, max_tokens=3))


@cache
def one_site():
    """The answer reads nothing but the stored latent entries of one K/V head."""
    rules = Blind("answer", ("prompt", "last_latent")), Blind("answer", ("latent",), (SITE,))
    return Engine(replace(untrained(), blind=rules))


@cache
def prompt_only():
    return Engine(replace(untrained(), blind=(Blind("answer", ("latent", "last_latent")),)))


@cache
def bundled(name):
    engine = Engine(load(name))
    pairs = make_pairs("balls", 32, model=engine.model)
    return engine, pairs, make_pairs("balls", 32, 1, engine.model, exclude=pairs)


def stopping():
    def stop(latents):
        return (latents[:, 0, :8].sum(-1) > cut) & (latents.shape[1] >= 3)

    straddling = [PAIRS[0].recipient, PAIRS[0].source]
    cut = Engine(untrained()).states(straddling).latents[:, 0, :8].sum(-1).mean()
    return replace(untrained(), stop=stop)


def moved(table):
    """Which rows changed the scores at all."""
    return table[["margin", "drop"]].abs().max(axis=1) > 1e-4


def plain_margin(model, patch, pairs=PAIRS):
    scores = reference.scores(model, pairs, [patch, Patch(segment=None)])
    gaps = (scores[..., 0] - scores[..., 1]).mean(1)
    return pytest.approx(float(gaps[0] - gaps[1]), abs=1e-3)


def test_a_summary_counts_pairs_and_not_rows():
    rows = pd.DataFrame({"pair": [0, 1, 0, 1], "target_win": [1, 0, 1, 1], "margin": [1, 2, 3, 6]})
    found = summarise(rows.assign(recipient_drop=2.0, target_delta=1.0, own_win=[1, 0, 0, 0]))
    assert (found["n"], found["rate"], found["margin"], found["own_win"]) == (2, 0.75, 3, 0.25)
    assert (found["low"], found["high"]) == pytest.approx((0.1979, 0.9733), abs=1e-3)
    assert found["margin_high"] == pytest.approx(3 + 12.706, abs=1e-3)  # Student's t for 2 and 4


def test_repeating_a_recipient_does_not_narrow_an_interval():
    once, often = (segment_split(untrained(), PAIRS * times) for times in (1, 5))
    columns = ["rate", "low", "high", "margin_low", "margin_high", "drop_low"]
    assert np.allclose(once[columns], often[columns], atol=1e-3) and set(often["n"]) == {40}


def test_the_random_heads_interval_covers_the_luck_of_the_draw():
    """One head of 16 is the carrier, so k random heads transfer k times in 16."""
    rng, covered = np.random.default_rng(0), []
    rows = pd.DataFrame({"patch": np.repeat(range(8), 32), "pair": np.tile(range(32), 8)})
    for size in [1, 2, 4, 8, 12] * 60:
        wins = np.repeat(rng.random(8) < size / 16, 32)
        scores = dict.fromkeys(["margin", "recipient_drop", "target_delta", "own_win"], wins * 1.0)
        found = summarise(rows.assign(target_win=wins, **scores))
        covered.append(found["low"] <= size / 16 <= found["high"])
    assert np.mean(covered) >= 0.93


def test_random_heads_are_pooled_as_draws_and_all_heads_are_not():
    table = head_pareto(one_site(), PAIRS, SELECTION, VALUES).set_index(["choice", "heads"])
    whole, random = table.loc["ranked", 6], table.loc["random"]
    for size in range(1, 6):
        assert random["margin_low"][size] < whole["margin"] * size / 6 < random["margin_high"][size]
    assert random["margin_low"][6] == whole["margin_low"]


def test_intervals_of_probes_and_wordings_cover_their_truth():
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        shared, noise, other = rng.normal(size=(3, 64, 16))
        fit = mean_of(r_squared_terms(shared[:, 0], shared[:, 0] + noise[:, 0]))
        twins = np.hstack([np.sign(shared), np.full((64, 1), 4)])
        gap = mean_of(gap_terms(twins, twins * np.c_[np.sign(other + 0.6745), np.ones(64)]))
        covered.append([fit["low"] < 0.5 < fit["high"], gap["low"] < 0.25 < gap["high"]])
    assert np.mean(covered, 0).min() >= 0.92


def test_replies_are_counted_by_kind():
    kinds = ["counterfactual", "counterfactual", "recipient", "own", "other", "unparseable"]
    rows = pd.DataFrame({"pair": [0, 0, 1, 1, 1, 1], "answer": [*"11234", None], "decoded": kinds})
    wins = {"target_win": "counterfactual", "recipient_win": "recipient", "own_win": "own"}
    found = summarise_replies(rows.assign(**{k: rows["decoded"] == v for k, v in wins.items()}))
    expected = {
        "n": 2,
        "rate": 2 / 6,
        "recipient": 1 / 6,
        "out_of_set": 2 / 6,
        "unparseable": 1 / 6,
    }
    expected |= {"entropy_within": (0 + 2) / 2, "entropy": np.log2(3) / 3 + 4 * np.log2(6) / 6}
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    "experiment, expected",
    [
        (segment_split, "segment in ('latent tail', 'whole cache')"),
        (lambda *a: group_scan(*a, VALUES, [0]), "layers in ('all (0-2)', 'not late (0-1)')"),
        (lambda *a: block_scan(*a, VALUES), "first <= 1 < first + width"),
        (lambda *a: suffix_windows(*a, VALUES), "window > 0"),
        (lambda *a: head_scan(*a, VALUES), "layer == 1 and head == 1"),
        (
            lambda *a: corruption_scan(*a, VALUES, ["matched", "zero", "mean"]),
            "region in ('latent tail', 'whole cache', "
            "'latent: all (0-2)', 'latent: not late (0-1)')",
        ),
        (field_corruption, "region == 'latent tail'"),
        (readout_stages, "region == 'latent tail' and stage != 'before the rollout'"),
    ],
)
def test_only_patches_of_the_readable_site_have_an_effect(experiment, expected):
    table = experiment(one_site(), PAIRS)
    if "stage" in table:  # each stage has its own baseline
        table[["margin", "drop"]] -= table.groupby("stage")[["margin", "drop"]].transform("first")
    assert moved(table).tolist() == table.eval(expected).tolist()


def test_steps_pause_where_they_say():
    table = step_scan(untrained(), FEW, VALUES).set_index(["state", "step"])["margin"]
    assert list(table["cache only"].index) == [1, 2, 3, 4, 5]
    assert table["cache + h", 2] == plain_margin(
        untrained(), Patch(2, "latent", "v", hidden=True), FEW
    )
    assert table["h only", 1] == plain_margin(untrained(), Patch(1, None, hidden=True), FEW)
    assert table["newest entry", 3] == plain_margin(
        untrained(), Patch(3, "latent", "v", window=1), FEW
    )


def test_time_scan_of_a_model_that_reads_only_the_prompt():
    table = time_scan(prompt_only(), PAIRS)
    assert moved(table).tolist() == (table["segment"] != "latent tail").tolist()
    assert np.ptp(table["margin"][moved(table)]) < 1e-3


def test_fields_follow_the_changed_number():
    def side(count):
        text = f"Alice has balls . She has {count} red balls ."
        return text, {"before": (0, 17), "count": (26, 26 + len(count))}

    (own, spans), (other, theirs) = side("7"), side("12")
    pair = Pair(own, other, {"counterfactual": "12", "recipient": "7"}, {}, "own", spans, theirs)
    table = field_routing(prompt_only(), [pair])
    assert list(table["region"][moved(table)]) == ["prompt prefix", "count"]
    assert table.groupby("region")["tokens"].first()[["before", "count"]].tolist() == [4, 1]
    missing = table.query("source == 'random'")
    assert not missing["n"].any() and missing["note"].str.contains("no source 'random'").all()


def test_truncation_matches_a_model_with_fewer_steps():
    table = truncation(untrained(), FEW, points=2).set_index(["prompt", "latents"])
    for name, pairs in {"recipient": FEW, "oracle": swapped(FEW)}.items():
        place = list(pairs[0].candidates).index("recipient")
        short, whole = (
            reference.scores(replace(untrained(), steps=steps), pairs, [Patch(segment=None)])[0]
            for steps in (0, 4)
        )
        row = table.loc[name, 0]
        assert row["scored"] == (short.argmax(1) == place).numpy().mean()
        assert row["drop"] == pytest.approx(float((whole - short)[:, place].mean()), abs=1e-3)


def test_truncation_is_greedy_accuracy_and_says_so():
    engine, pairs, _ = bundled("tiny-natural")
    table = truncation(engine, pairs, points=2)
    row, shorter = table.iloc[0], Engine(replace(engine.model, steps=0))
    assert row["rate"] == shorter.decode(pairs, [Patch(segment=None)])["recipient_win"].mean()
    assert row["rate"] < row["scored"] and set(table["rate_kind"]) == {"greedy"}
    assert chart_of("truncation", table).label == "right answer written"
    first_release = upgraded_table("truncation", table.drop(columns=["rate_kind", "scored"]))
    assert "among the candidates" in chart_of("truncation", first_release).label


def test_truncation_keeps_the_rollouts_that_have_already_stopped():
    engine = Engine(stopping())
    table = truncation(engine, PAIRS).query("prompt == 'recipient'").set_index("latents")
    cut = truncation(untrained(), PAIRS).query("prompt == 'recipient'").set_index("latents")
    clean = engine.interchange(PAIRS, [Patch(segment=None)])
    assert set(table["n"]) == {8} and set(clean["stop"]) == {3, 4} and not moved(table)[4]
    assert (
        table["scored"][2] == cut["scored"][2] and table["scored"][4] == clean["target_win"].mean()
    )


def test_a_long_rollout_is_scanned_at_a_bounded_number_of_steps():
    model, pairs = replace(untrained(), steps=40), PAIRS[:1]
    steps, times = step_scan(model, pairs, VALUES, points=4), time_scan(model, pairs, points=3)
    assert list(steps["step"].unique()) == [1, 29, 38, 40, 41] and len(times) == 3 * 6
    assert suffix_windows(model, pairs, VALUES)["window"].unique().tolist() == spaced(40)
    assert truncation(model, pairs, points=2)["latents"].tolist() == [0, 40] * 2
    assert all(len(spaced(n)) <= 12 and spaced(n)[-1] == n - 1 for n in range(1, 600))


def test_a_short_rollout_is_set_aside_only_where_it_lacks_the_step():
    engine = Engine(stopping())
    longer = [p for p in PAIRS if reference.clean(engine.model, p.recipient).stop == 4]
    design = [({"back": back}, Patch(back=back, hidden=True)) for back in (0, 3)]
    table = measure(engine, PAIRS, design)
    assert table["n"].tolist() == [8, len(longer)] and table["set_aside"][1] == 8 - len(longer) > 0
    assert table["margin"][1] == plain_margin(engine.model, design[1][1], longer)


def lengthened(pairs, count):
    """The first `count` pairs get an oracle that is longer than their recipient."""
    longer = [replace(p, source=f"Alice {p.source}", source_fields={}) for p in pairs[:count]]
    return longer + pairs[count:]


@pytest.mark.parametrize(
    "experiment",
    [
        segment_split,
        time_scan,
        lambda *a: block_scan(*a, PROMPT),
        lambda *a: rank_heads(*a, PROMPT, confirm=2),
        lambda *a: gradient_times_value(*a, PROMPT),
        lambda *a: probe_directions(*a, SELECTION, PROMPT),
    ],
)
def test_pairs_of_unequal_length_are_left_out_of_every_row(experiment):
    mixed, equal = experiment(untrained(), lengthened(PAIRS, 2)), experiment(untrained(), PAIRS[2:])
    assert mixed["n"].tolist() == equal["n"].tolist() and mixed["n"].max() == 6
    if "variable" not in mixed:  # the probes are fitted without the tested problems, which differ
        number = "margin" if "margin" in mixed else "value"
        assert np.allclose(mixed[number], equal[number], atol=1e-3, equal_nan=True)


def test_one_aligned_pair_does_not_cost_the_latent_rows_the_others():
    n = segment_split(untrained(), lengthened(PAIRS, 7)).groupby("segment")["n"].first()
    assert n["latent tail"] == 8 and n["prompt prefix"] == 1


def test_a_gap_is_taken_over_the_pairs_that_have_both_sources():
    engine, pairs, _ = bundled("tiny-latent-tail")
    some = [replace(pair, sources={}) for pair in pairs[:20]] + pairs[20:]
    part, alone = (source_controls(engine, one, VALUES)[2:] for one in (some, pairs[20:]))
    assert set(part["n"]) == {12} and np.allclose(part["gap_low"], alone["gap_low"])


def test_stops_are_split_by_the_two_rollouts():
    model = stopping()
    lengths = [[reference.clean(model, t).stop for t in (p.recipient, p.source)] for p in PAIRS]
    unequal = [pair for pair, (a, b) in zip(PAIRS, lengths, strict=True) if a != b]
    table = stop_split(model, PAIRS).set_index(["object", "stops"]).loc["last 2 K/V + h"]
    assert table["n"].to_dict() == {"all": 8, "equal": 8 - len(unequal), "unequal": len(unequal)}
    assert table["margin"]["unequal"] == plain_margin(model, Patch(hidden=True, window=2), unequal)


def test_planted_values_copy_every_source():
    engine, pairs, _ = bundled("tiny-latent-tail")
    same = {"oracle", "same_answer", "same_partial", "cross_template"}
    scored, written = (run(engine, pairs, VALUES) for run in (source_controls, decoded_controls))
    for table in (scored, written):
        assert set(table.query("rate > 0.7")["source"]) == same
        assert table.query("source not in @same")["rate"].max() < 0.25
        assert table["own_win"].min() > 0.7
    assert set(scored.query("gap_low > 0.25")["source"]) == set(scored["source"]) - same


def test_the_screen_finds_the_readable_site_and_reports_only_exact_effects():
    table = rank_heads(one_site(), PAIRS, VALUES, confirm=2)
    assert [site for site, x in zip(sites_of(table), table["screen"], strict=True) if x] == [SITE]
    assert table["margin"].notna().tolist() == [True] * 2 + [False] * 4
    table = rank_heads(untrained(), PAIRS, VALUES, confirm=2)
    for site, margin in zip(sites_of(table)[:2], table["margin"], strict=False):
        assert margin == plain_margin(untrained(), Patch(component="v", sites=[site]))


def test_the_screen_finds_the_planted_layer():
    engine, pairs, _ = bundled("tiny-latent-tail")
    assert rank_heads(engine, pairs, VALUES, confirm=1)["layer"][0] == 2


def test_pareto_ranks_on_some_pairs_and_scores_on_others():
    with pytest.raises(InputError, match="exclude=pairs"):
        head_pareto(untrained(), PAIRS, PAIRS[:3], VALUES)
    margin = head_pareto(untrained(), PAIRS, SELECTION, VALUES).set_index(["heads", "choice"])[
        "margin"
    ]
    whole = plain_margin(untrained(), VALUES)
    assert margin[6, "ranked"] == whole and margin[6, "random"] == whole
    best = sites_of(head_scan(untrained(), SELECTION, VALUES))[:2]
    assert margin[2, "ranked"] == plain_margin(untrained(), Patch(component="v", sites=best))


@pytest.mark.parametrize("seed", range(5))
def test_the_staircase_finds_the_narrowest_block(seed):
    rng = np.random.default_rng(seed)
    for _ in range(50):
        needs = [set(rng.integers(0, 32, rng.integers(1, 4))) for _ in range(3)]
        found = staircase(32, lambda block, needs=needs: any(n <= set(block) for n in needs))
        assert min(map(len, found)) == min(max(n) - min(n) + 1 for n in needs)


def test_narrowing_a_prompt_carrier_matches_a_search_of_everything():
    engine, pairs, _ = bundled("tiny-prompt-prefix")
    found, layers = narrow(engine, pairs, PROMPT, floor=0.7), engine.model.layers

    def transfers(patch):
        rows = engine.interchange(pairs, [patch]), engine.decode(pairs, [patch])
        return min(table["target_win"].mean() for table in rows) >= 0.7

    blocks = [range(a, b) for b in range(layers + 1) for a in range(b)]
    widths = [len(block) for block in blocks if transfers(replace(PROMPT, layers=block))]
    assert len(found["layers"].layers) == min(widths) and all(map(transfers, found.values()))
    assert {layer for layer, _ in found["heads"].sites} <= set(found["layers"].layers)
    fields = [name for name in pairs[0].recipient_fields if transfers(replace(PROMPT, field=name))]
    sizes = {name: np.ptp(pairs[0].recipient_fields[name]) for name in fields}
    assert getattr(found.get("field"), "field", None) == min(sizes, key=sizes.get, default=None)


def test_narrowing_finds_the_planted_layer():
    engine, pairs, _ = bundled("tiny-latent-tail")
    found = narrow(engine, pairs, VALUES)
    assert found["layers"] == Patch(component="v", layers=[2]) and "field" not in found
    assert {layer for layer, _ in found["heads"].sites} == {2}
    assert narrow(engine, pairs, PROMPT) == {}


@pytest.mark.parametrize(
    "carrier, places",
    [
        (VALUES, lambda n, end, span: range(n, end)),
        (Patch(component="v", window=1), lambda n, end, span: [end - 1]),
        (Patch(component="k", latents=[2], heads=[1]), lambda n, end, span: [n + 1]),
        (Patch(step=2, sites=[SITE]), lambda n, end, span: [n]),
        (Patch(segment="prompt", tokens=[4, -1], layers=[0]), lambda n, end, span: [4, n - 1]),
        (Patch(segment="full", field="facts", window=1), lambda n, end, span: [*span, end - 1]),
    ],
)
def test_a_probe_sees_exactly_the_carriers_entries(carrier, places):
    model = stopping()
    found = mean_entries(model, [pair.get("recipient") for pair in PAIRS], carrier)
    for row, pair in zip(found, PAIRS, strict=True):
        plain = reference.clean(model, pair.recipient)
        span = model.token_span(pair.recipient, pair.recipient_fields["facts"])
        slots, expected = list(places(plain.n, plain.n + plain.stop - 1, span)), np.zeros_like(row)
        for layer, head in carrier.sites_in(3, 2):
            for side in map("kv".index, carrier.component):
                expected[side, layer, head] = (
                    plain.cache[layer][side][0, head, slots].mean(0).detach()
                )
        assert np.allclose(row, expected, atol=1e-4)


READERS = {
    "probe_scan": lambda carrier: probe_scan(one_engine(), PAIRS, SELECTION[:2], carrier),
    "probe_directions": lambda carrier: probe_directions(
        one_engine(), PAIRS[:2], SELECTION[:2], carrier
    ),
    "cross_template": lambda carrier: cross_template_geometry(one_engine(), PAIRS[:3], carrier),
    "corruption_scan": lambda carrier: corruption_scan(one_engine(), PAIRS[:1], carrier),
    "gradient": lambda carrier: gradient_times_value(one_engine(), PAIRS[:1], carrier),
    "rank_heads": lambda carrier: rank_heads(one_engine(), PAIRS[:1], carrier, 6),
    "block_scan": lambda carrier: block_scan(one_engine(), PAIRS[:1], carrier, [1]),
}
WHOLE = Patch(segment="full", component="v")
CHANGES = {
    "step": 3,
    "segment": "latent",
    "component": "k",
    "layers": [1],
    "heads": [1],
    "hidden": True,
    "source": "random",
    "sites": [SITE],
    "window": 1,
    "field": "facts",
    "back": 1,
    "resume": False,
    "write": "zero",
    "latents": [1],
    "tokens": [-2],
    "once": True,
    "also": [Patch(step=1)],
    "share": 0.5,
    "mark": "sum",
    "loops": [2],
}
VARIED = {"corruption_scan": {"component", "layers", "sites"}, "block_scan": {"layers", "sites"}}


@cache
def one_engine():
    return Engine(untrained())


@pytest.mark.parametrize("name", READERS)
def test_each_field_of_a_carrier_changes_the_result_or_is_refused(name):
    def numbers(carrier):
        table = READERS[name](carrier)
        return table["value" if "value" in table else "margin"].round(5).fillna(0).tolist()

    companions = {"direction", "seed", "hold", "align", "shift"}  # of write, hidden and source
    needs_a_stop = {"restop"}  # tested below, on a model that has one
    assert CHANGES.keys() | companions | needs_a_stop == {field.name for field in fields(Patch)}
    plain = numbers(WHOLE)
    for field in CHANGES.keys() - VARIED.get(name, set()):
        with suppress(InputError):
            assert numbers(replace(WHOLE, **{field: CHANGES[field]})) != plain, field


def test_restop_is_honoured_by_a_scan_and_refused_by_the_gradient():
    engine = Engine(stopping())
    early = replace(WHOLE, step=1, hidden=True)
    held = block_scan(engine, PAIRS[:4], early, [1])
    freed = block_scan(engine, PAIRS[:4], replace(early, restop=True), [1])
    assert not np.allclose(held["margin"], freed["margin"])
    with pytest.raises(InputError, match="restop"):
        gradient_times_value(engine, PAIRS[:1], replace(WHOLE, restop=True))


def test_the_gradient_is_of_the_loops_that_are_named():
    engine = Engine(load("tiny-loop"))
    pairs = make_pairs("hops", 2, model=engine.model)

    def values(loops):
        return gradient_times_value(engine, pairs, replace(WHOLE, loops=loops))["value"]

    assert np.allclose(values([1, 2, 3, 4]), values(None))
    assert not np.allclose(values([1]), values([4]))


@pytest.fixture
def linear_code(monkeypatch):
    """Stand-in features: channel 0 of layer 2, head 0 is twice the first number in the prompt."""

    def features(engine, sources, carrier):
        values = np.zeros((len(sources), 2, 3, 2, 8), dtype=np.float32)
        values[:, 1, 2, 0, 0] = [2 * int(re.search(r"\d+", one.text)[0]) for one in sources]
        return values

    monkeypatch.setattr("scit.probes.mean_entries", features)


def test_probes_read_a_variable_only_where_it_is(linear_code):
    table = probe_scan(untrained(), PAIRS, SELECTION, VALUES).set_index(["variable", "layers"])
    assert table["value"]["A", "late (2)"] > 0.99 and table["value"]["A", "not late (0-1)"] <= 0
    assert table["shuffled"]["A", "late (2)"] < 0.5 and table["value"]["B", "late (2)"] < 0.5


def test_a_probe_push_writes_the_oracles_number(linear_code):
    table = probe_directions(untrained(), PAIRS, SELECTION, VALUES)
    push = np.zeros((len(PAIRS), 3, 2, 8), dtype=np.float32)
    push[:, 2, 0, 0] = [2 * (p.source_values["A"] - p.recipient_values["A"]) for p in PAIRS]
    push = torch.tensor(1.01 * push)  # the ridge shrinks the probe by 1%
    patch = Patch(component="v", write="add", direction=push)
    margin = table.set_index(["variable", "direction"])["margin"]["A", "probe"]
    assert margin == plain_margin(untrained(), patch)


def test_a_wording_agrees_perfectly_with_itself():
    twins = [replace(p, sources={"cross_template": Source(p.source, "0")}) for p in PAIRS]
    table = cross_template_geometry(untrained(), twins, VALUES)
    assert np.allclose(table[["paired", "cka"]], 1) and (table["low"] > 0).all()
    assert np.allclose(table["value"], 1 - table["off_diagonal"])


def test_difference_ranks_match_the_plain_caches():
    pair, table = PAIRS[0], difference_ranks(untrained(), PAIRS[:1])
    ours, theirs = (reference.clean(untrained(), text) for text in (pair.recipient, pair.source))
    own, other, n = ours.cache, theirs.cache, ours.n
    for segment, span in {"latent tail": slice(n, -1), "prompt prefix": slice(n)}.items():
        parts = [b - a for x, y in zip(own, other, strict=True) for a, b in zip(x, y, strict=True)]
        matrix = torch.cat(parts)[:, :, span].reshape(-1, 8).detach().numpy()
        found = table[table["segment"] == segment].set_index("quantity")["value"]
        norm, top = np.linalg.norm(matrix), np.linalg.norm(matrix, 2)
        assert found[["norm", "stable rank"]].tolist() == pytest.approx(
            [norm, (norm / top) ** 2], 1e-3
        )


@pytest.mark.parametrize("steps", [0, 4])
def test_attention_without_queries_is_uniform(steps):
    model = untrained.__wrapped__()
    for layer in model.lm.base_model.layers:
        torch.nn.init.zeros_(layer.self_attn.q_proj.weight)
    table = readout_attention(replace(model, steps=steps), PAIRS, SELECTION, PROMPT, top=2)
    slots = np.array([len(model.prompt_ids(PAIRS[0].recipient)), steps, 5])
    assert np.allclose(table["value"], [*slots / slots.sum(), np.log2(slots.sum())] * 2, atol=1e-4)


def test_gradient_times_value_matches_finite_differences():
    engine, pair, last = Engine(untrained()), PAIRS[:1], Patch(component="v", window=1)
    nudges = np.zeros((8, 3, 2, 8), dtype=np.float32)
    nudges[:, *SITE] = 0.02 * np.eye(8)
    patches = [replace(last, write="add", direction=sign * n) for sign in (1, -1) for n in nudges]
    up, down = engine.interchange(pair, patches)["margin"].to_numpy().reshape(2, 8)
    value = reference.clean(engine.model, pair[0].recipient).cache[SITE[0]][1][0, SITE[1], -2]
    table = gradient_times_value(engine, pair, last, along=0).set_index(["layer", "head"])
    expected = np.abs((up - down) / 0.04 * value.detach().numpy()).sum()
    assert table["value"][SITE] == pytest.approx(expected, rel=0.02)


def test_gradients_run_on_a_batch_of_the_default_size():
    model = bundled("tiny-latent-tail")[0]
    table = gradient_times_value(model, make_pairs("balls", 128, model=model.model), VALUES)
    assert table["layer"][table["value"].idxmax()] == 2


@torch.no_grad()
def test_the_lens_reads_each_state_before_the_latent_step():
    model = stopping()
    found = lens_tokens(model, [pair.recipient for pair in PAIRS], top=1)[..., 0]
    for row, pair in zip(found, PAIRS, strict=True):
        latents = reference.clean(model, pair.recipient).latents
        prompt = reference.embed(model, model.prompt_ids(pair.recipient))
        logits = reference.run(model, torch.cat([prompt, torch.stack(latents[:-1])]), []).logits
        assert row.tolist() == logits[-len(latents) :].argmax(-1).tolist() + [-1] * (
            4 - len(latents)
        )
    table = logit_lens(model, PAIRS, top=model.lm.config.vocab_size)
    assert set(table["rate"]) == {1}
    assert table.groupby("step")["n"].max()[4] == (found[:, 3] >= 0).sum()


def own_pairs(pairs):
    """No controls, no fields, words for answers, and sources longer than their recipients."""
    answers = {"counterfactual": "red", "recipient": "blue"}
    return [Pair(pair.recipient, f"Alice has {pair.source}", answers) for pair in pairs]


def two_options(pairs):
    """Every other answer is red, and one pair has prompts of unequal length."""
    sides = [
        {"counterfactual": "red", "recipient": "blue"},
        {"counterfactual": "blue", "recipient": "red"},
    ]
    plain = [Pair(p.recipient, p.source, sides[i % 2]) for i, p in enumerate(lengthened(pairs, 1))]
    return complete(plain, 0, untrained())


CASES = {
    "grouped heads": lambda: (untrained(), FEW, SELECTION[:2], Patch(hidden=True)),
    "variable stops": lambda: (stopping(), PAIRS, SELECTION[:2], VALUES),
    "no latents": lambda: (replace(untrained("gpt2"), steps=0), PAIRS, SELECTION, PROMPT),
    "no call, one latent": lambda: (replace(untrained(), steps=1), PAIRS, SELECTION, Patch()),
    "two options": lambda: (untrained(), two_options(PAIRS), two_options(SELECTION), PROMPT),
    "own pairs": lambda: (untrained(), own_pairs(PAIRS[:2]), own_pairs(SELECTION[:1]), VALUES),
}
ALWAYS = {"segments", "truncation", "readout_stages"}
NOT_RUN = {
    "grouped heads": {"stops", "enlarged"},
    "variable stops": {"enlarged"},
    "no latents": {"stops", "enlarged", "windows", "steps", "time_scan", "logit_lens"},
    "no call, one latent": set(EXPERIMENTS)
    - {*ALWAYS, "fields", "field_corruption", "time_scan", "difference_ranks", "logit_lens"},
    "two options": {"stops", "enlarged", "fields", "field_corruption"}
    | {"probes", "probe_directions", "cross_template"},
    "own pairs": {"stops", "enlarged", "sources", "corruption", "fields", "field_corruption"}
    | {"probes", "probe_directions", "cross_template"},
}


@cache
def battery(case):
    return run_battery(*CASES[case]())


@pytest.mark.parametrize("case", CASES)
def test_the_battery_runs_what_applies_and_says_why_not(case, tmp_path):
    tables, not_run = battery(case)
    assert not battery(case).failed
    assert set(not_run) == NOT_RUN[case] and set(tables) == set(EXPERIMENTS) - NOT_RUN[case]
    assert all(reason and "\n" not in reason for reason in not_run.values())
    for name, table in tables.items():
        table.to_parquet(tmp_path / "table")
        pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "table"), table)
        assert ("not causal" in table["evidence"][0]) == EXPERIMENTS[name].chart.auxiliary
        assert "rate" not in table or table["rate_kind"][table["n"] > 0].notna().all()
        assert table["n"].all() or table["note"][table["n"] == 0].str.len().all()


@pytest.mark.parametrize(
    "case, names",
    [
        ("variable stops", ["layer_groups", "steps", "time_scan", "stops", "greedy"]),
        ("no latents", ["segments", "truncation", "difference_ranks"]),
        ("own pairs", ["segments", "heads", "logit_lens"]),
    ],
)
def test_awkward_tables_are_drawn_without_touching_pyplot(case, names):
    tables, settings = battery(case)[0], dict(plt.rcParams)
    figures = [plot(name, tables[name]) for name in names]
    for name, figure in zip(names, figures, strict=True):
        assert figure._repr_png_().startswith(b"\x89PNG")
        assert ("not causal" in figure.get_suptitle()) == EXPERIMENTS[name].chart.auxiliary
    said = [text.get_text() for ax in plot_mechanism(tables).axes for text in ax.texts]
    assert any("not run" in text for text in said) == (case != "variable stops")
    assert not plt.get_fignums() and dict(plt.rcParams) == settings


def by_layer(model, pairs, carrier):
    design = [({"layer": i}, replace(carrier, layers=[i])) for i in range(model.model.layers)]
    return measure(model, pairs, design)


MINE = Experiment("mine", by_layer, Chart("Each <b>layer</b>", "Read with care.", by="layer"))


def test_a_users_experiment_runs_with_a_verdict_and_carries_its_chart():
    tables = diagnose(bundled("tiny-latent-tail")[0], "balls", 16, experiments=[MINE]).tables
    assert list(tables) == ["mine"] and tables["mine"].query("rate > 0.8")["layer"].tolist() == [2]
    assert chart_of("mine", tables["mine"]).caption == "Read with care."


def test_a_failure_is_not_filed_as_not_run_and_costs_no_other_table():
    def raising(error):
        def function():
            raise error

        return replace(MINE, name=type(error).__name__.lower(), function=function)

    errors = InputError("Scores are not finite."), MemoryError("full"), NotApplicable("No need.")
    with pytest.warns(RuntimeWarning, match="failed") as warned:
        found = run_battery(
            untrained(), PAIRS, [], VALUES, experiments=[*map(raising, errors), "heads", MINE]
        )
    assert found.failed == {
        "inputerror": "InputError: Scores are not finite.",
        "memoryerror": "MemoryError: full",
    }
    assert list(found.not_run) == ["notapplicable", "heads"] and len(warned) == 2
    assert list(found.tables) == ["mine"]


def test_scores_that_overflow_are_a_failure():
    huge = np.full((3, 2, 8), np.inf, np.float32)
    carrier = Patch(component="v", write="add", direction=huge)
    with pytest.warns(RuntimeWarning, match="layer_blocks"):
        found = run_battery(untrained(), PAIRS, [], carrier, experiments=["layer_blocks"])
    assert list(found.failed) == ["layer_blocks"] and not found.not_run


@pytest.mark.parametrize(
    "given, message",
    [
        (["segment"], "no experiment 'segment'"),
        (["no_such_module:x"], "Cannot import"),
        ([by_layer], "not an Experiment"),
        ([replace(MINE, name="../up")], "lower-case word"),
        ([replace(MINE, function=lambda engine: None)], "but not engine"),
        ([replace(MINE, needs=["luck"])], "needs is a list from"),
        ([replace(MINE, chart=Chart("No axis"))], "needs by="),
        (["steps", replace(MINE, name="steps")], "Two experiments"),
    ],
)
def test_a_bad_experiment_is_refused_before_any_runs(given, message):
    with pytest.raises(InputError, match=message):
        chosen(given)


def test_the_picture_of_a_patch_marks_its_entries():
    entries = patch_entries(Patch(step=3, segment="full", sites=[(1, 0)], window=1), 2, 2, 4)
    assert (
        entries.fillna(-1).to_numpy().tolist()[2] == [1, 0, 1, -1, -1] and entries.sum().sum() == 2
    )


def test_plots_do_not_import_torch():
    code = "import sys, scit.battery, scit.plots; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_map_covers_the_paper_and_names_real_functions():
    page = (Path(__file__).parents[1] / "docs" / "battery.md").read_text(encoding="utf-8")
    lists = re.findall(r"Tables? ([\d, ]+)|\| ([\d, ]+) \|$", page, re.M)
    assert set(map(int, re.findall(r"\d+", str(lists)))) == set(range(1, 59))
    assert sorted(re.findall(r"\| Figure (\d+) ", page)) == ["2", "3", "5"]
    for module, name in set(re.findall(r"`(scit(?:\.\w+)?)\.(\w+)[`(]", page)):
        assert hasattr(importlib.import_module(module), name), f"{module}.{name}"
    assert all(f"| `{name}` |" in page for name in EXPERIMENTS)
