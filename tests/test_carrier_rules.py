"""The rule on made-up evidence, one step at a time. The paper's own calls are in its notebook."""

import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from made_up import evidence_with, rows_with
from scipy.stats import binom

from scit import InputError, Patch, audits
from scit.questions.carrier_rules import Setting
from scit.questions.verdicts import Verdict, digest, judge
from scit.stats import difference_interval, mean_interval, rate_interval
from scit.study.evidence import Measure, from_rows
from scit.study.gate import Thresholds
from scit.study.labels import measure_named
from scit.training.calibration import errors_by_n

GATE = {"clean (decoded)": 1, "clean oracle (decoded)": 1, "clean": 1}
LATENT = GATE | {"latent kv": 1, "prompt kv": 0}
JOINT = GATE | {"latent kv": 0.5, "prompt kv": 0, "latent kv+h": 1, "prompt kv+h": 0.4, "h": 0.3}


def call(rates, n=1000, **setting):
    return judge(evidence_with(rates, n), Setting(**setting))


@pytest.mark.parametrize(
    "rates, segment, reason",
    [
        (LATENT, "latent", None),
        (GATE | {"latent kv": 0.25, "prompt kv": 0.8}, "prompt", None),
        (LATENT | {"clean oracle (decoded)": 0.79}, None, "incompetent"),
        ({"latent kv": 1, "prompt kv": 0}, None, "incomplete"),
        (GATE | {"latent kv": 1}, None, "incomplete"),
        (LATENT | {"prompt kv": 0.26}, None, "diffuse"),
        (LATENT | {"latent kv (decoded)": 0.79}, None, "diffuse"),
        (GATE | {"latent kv": 0.5, "prompt kv": 0.5, "full kv": 1}, None, "diffuse"),
        (GATE | {"latent kv": 0.7, "prompt kv": 0, "full kv": 0.7}, None, "whole_cache"),
        (JOINT, "latent", None),
        (JOINT | {"prompt kv+h": 0.8}, None, "diffuse"),
        (JOINT | {"prompt kv": 0.3}, None, "diffuse"),
        (JOINT | {"h": 0.8}, None, "hidden"),
        (LATENT | {"latent kv, from random": 0.58}, "latent", None),
        (LATENT | {"latent kv": 0.95, "latent kv, from random": 0.7}, "latent", None),
        (LATENT | {"latent kv, from random": 0.76}, None, "unspecific"),
    ],
)
def test_the_call(rates, segment, reason):
    verdict = call(rates)
    assert verdict.segment == segment
    assert (
        verdict.status
        == {"latent": "active_carrier", "prompt": "carrier_shift", None: "no_call"}[segment]
    )
    assert verdict.no_call_kind == reason and bool(verdict.no_call_reason) == bool(reason)
    assert (verdict.summary().command or "").startswith("scit.") == bool(
        reason or verdict.borderline
    )
    assert verdict.needs_hidden == (rates is JOINT if segment else None)


@pytest.mark.parametrize(
    "k, v, named", [(0, 1, "v"), (0.9, 0.25, "k"), (0.3, 1, "kv"), (0, 0, "kv")]
)
def test_keys_or_values(k, v, named):
    assert call(LATENT | {"latent k": k, "latent v": v}).component == named


@pytest.mark.parametrize(
    "active, other, necessity",
    [
        (0.5, 1, "full"),
        (0.51, 1, "partial"),
        (0.2, 0.6, "partial"),
        (0.2, 0.2, "none"),
        (1, 1, "none"),
    ],
)
def test_necessity(active, other, necessity):
    rates = {"latent kv, from corruption": active, "prompt kv, from corruption": other}
    assert call(LATENT | rates).necessity == necessity


def test_context_bound_needs_all_five_controls():
    names = [
        "latent kv, from same_answer",
        "latent kv, from partial_inputs",
        "latent kv, last 1",
        "h",
    ]
    weak = dict.fromkeys(names, 0.3)
    assert call(LATENT | weak).context_bound is None
    assert call(LATENT | weak | {"latent k": 0}).context_bound is True
    assert call(LATENT | weak | {"latent k": 0, "h": 0.76}).context_bound is False


def test_what_is_missing_is_listed_and_never_invented():
    verdict = call(LATENT)
    assert verdict.necessity is None and verdict.copying is None
    assert all(check.value is None for check in verdict.checks if check.outcome == "not run")
    assert "Not run: latent cache;" in " ".join(verdict.explain())


def test_the_rule_asks_for_one_stage_at_a_time():
    def wanted(rates, **options):
        return set(map(str, call(rates, **options).wanted))

    assert wanted({}) == {"clean (decoded)", "clean oracle (decoded)"}
    assert wanted(GATE | {"clean (decoded)": 0.1}) == set()
    assert wanted(GATE) == {"latent kv", "prompt kv", "full kv"}
    assert wanted(GATE, unavailable=[measure_named("prompt kv")]) == {"latent kv", "full kv"}
    later = wanted(LATENT | {"full kv": 1, "latent kv (decoded)": 1})
    assert {"latent k", "latent v"} <= later and not {"prompt k", "prompt v"} & later


def test_borderline_follows_the_interval_and_the_call_follows_the_point():
    rates = LATENT | {"latent kv": 0.85}
    few, many = call(rates, n=40), call(rates, n=1000)
    assert few.segment == many.segment == "latent" and few.borderline and not many.borderline


def test_partial_necessity_compares_pair_by_pair():
    """Eight pairs lost and none gained is clear when paired, and not when the rates stand alone."""
    rates = {"latent kv": 1, "prompt kv": 0, "clean": 1}
    rates |= {"latent kv, from corruption": 0.52, "prompt kv, from corruption": 0.6}
    rows = rows_with(rates | {"clean oracle": 1}).sample(frac=1, random_state=0)
    assert judge(from_rows(rows)).necessity == "partial"
    assert call(GATE | rates, n=100).necessity == "none"


def test_thresholds_are_parameters():
    rates = LATENT | {"latent kv": 0.77}
    assert call(rates).segment is None
    assert call(rates, limits=Thresholds(floor=0.75)).segment == "latent"
    with pytest.raises(InputError, match="from 0 to 1"):
        Thresholds(floor=80)


def test_the_rivals_share_of_the_drop_is_a_threshold():
    rates = LATENT | {"latent kv, from corruption": 0.2, "prompt kv, from corruption": 0.7}
    assert call(rates).necessity == "full"  # 0.3 is under half of 0.8
    assert call(rates, limits=Thresholds(spared=0.3)).necessity == "partial"


def test_fifteen_pairs_get_their_rates_and_no_call():
    few = call(LATENT, n=15)
    assert (few.no_call_kind, few.borderline) == ("too_few", False)
    assert "15 of 15 pairs" in few.explain()[0] and call(LATENT, n=16).segment == "latent"


def test_a_whole_cache_that_is_ranked_but_not_written_is_no_lack_of_localisation():
    scored = GATE | {"latent kv": 0.87, "prompt kv": 0.05, "full kv": 0.87}
    verdict = call(scored | {"latent kv (decoded)": 0.6, "full kv (decoded)": 0.6})
    assert verdict.no_call_kind == "whole_cache" and "localised" not in repr(verdict)
    assert "whole cache does not reach the floor" in verdict.no_call_reason


@pytest.mark.parametrize(
    "changes, four, two",
    [
        ({"prompt kv": 0.45}, None, "latent"),  # chance, among two
        ({"prompt kv": 0.52}, None, None),
        ({"latent kv": 0.85}, "latent", None),  # the floor is 13/15
        ({"clean (decoded)": 0.85}, "latent", None),
        ({"latent kv, from random": 0.8}, None, "latent"),
    ],
)
def test_thresholds_keep_their_place_between_chance_and_one(changes, four, two):
    assert call(LATENT | changes, chance=0.1).segment == call(LATENT | changes).segment == four
    assert call(LATENT | changes, chance=0.5).segment == two


@pytest.mark.parametrize(
    "rates, borderline",
    [
        (LATENT | {"latent kv": 0.82}, True),
        (LATENT | {"prompt kv": 0.28}, True),
        (LATENT | {"clean (decoded)": 0.78}, True),
        (LATENT | {"clean (decoded)": 0.78, "clean oracle (decoded)": 0.3}, False),
        (LATENT | {"latent v": 0.8, "latent k": 0.25}, False),  # only the component could change
        (LATENT | {"latent kv, from corruption": 0.5, "prompt kv, from corruption": 1}, False),
        (JOINT | {"latent kv": 0.78, "prompt kv": 0.6}, False),  # the rival bars either call
        (JOINT | {"latent kv": 0.81, "latent kv (decoded)": 0.3}, False),
        (JOINT | {"latent kv": 0.78}, True),  # with or without h
        (JOINT | {"latent kv": 0.78, "prompt kv": 0.27, "latent kv+h": 0}, True),  # both must turn
    ],
)
def test_borderline_only_if_more_pairs_could_change_the_headline(rates, borderline):
    verdict = call(rates, n=100)
    assert any(check.borderline for check in verdict.checks)
    assert verdict.borderline == ("(borderline)" in verdict.headline) == borderline


def test_a_call_that_is_not_borderline_holds_at_every_corner_of_its_intervals():
    random, firm = np.random.default_rng(0), 0
    names = ["latent kv", "prompt kv", "latent kv+h", "prompt kv+h", "h"]
    for _ in range(60):
        rates = dict(zip(names, random.choice([0, 0.22, 0.3, 0.77, 0.84, 1], 5), strict=True))
        if (verdict := call(GATE | rates, n=100)).borderline:
            continue
        firm, found = firm + 1, evidence_with(rates, 100).rates.values()
        for ends in product(*((one.low, one.high) for one in found)):
            moved = call(GATE | dict(zip(names, ends, strict=True)), n=10**6)
            assert (moved.segment, moved.needs_hidden) == (verdict.segment, verdict.needs_hidden)
    assert 15 < firm < 55


def made_up(latent, prompt, accuracy=1.0, **more):
    rates = {"clean": accuracy, "clean oracle": accuracy, "full kv": 1, "h": 0}
    for segment, rate in {"latent": latent, "prompt": prompt}.items():
        for patch in (f"{segment} kv", f"{segment} kv+h"):
            rates |= {patch: rate, f"{patch}, from random": 0}
    return rows_with(rates | {name.replace("_", " "): rate for name, rate in more.items()})


def test_rewording_a_label_changes_no_verdict(monkeypatch):
    rows = made_up(1, 0, latent_v=1, latent_k=0)
    before = digest(rows, {}).judge()
    stored = json.loads(json.dumps(before.to_dict()))
    monkeypatch.setattr(Patch, "__str__", lambda patch: "the same words for every patch")
    after = digest(rows.assign(measure="?"), {}).judge()
    assert (after.segment, after.component) == ("latent", "v") and repr(after) == repr(before)
    assert Verdict.from_record(stored).checks == before.checks


def test_audits_count_calls_as_a_hand_would():
    results = [digest(made_up(*one), {}) for one in [(1, 0), (0.82, 0.22), (0, 1, 0.85)]]
    audit = audits.threshold_audit(results)
    kept = (audit["floor"] <= 0.8) & (audit["ceiling"] >= 0.25)
    assert audit["latent"].equals(1 + kept) and audit["no_call"].equals(1 - kept)
    unpatched = digest(rows_with({"clean": 0.75, "clean oracle": 0.75}), {})
    audit = audits.competence_audit([*results, unpatched])
    assert list(audit["needs_rerun"]) == [1, 0, 0] and list(audit["no_call"]) == [0, 1, 2]


def test_the_audit_agrees_with_judging_every_setting_afresh():
    random, levels = np.random.default_rng(0), [0, 0.1, 0.15, 0.25, 0.3, 0.75, 0.8, 0.87, 1]
    for _ in range(12):
        joint = dict(
            zip(["latent_kv+h", "prompt_kv+h", "h"], random.choice(levels, 3), strict=True)
        )
        result = digest(made_up(*random.choice(levels, 2), **joint), {})
        for line in audits.threshold_audit([result]).itertuples():
            segment = result.judge({"floor": line.floor, "ceiling": line.ceiling}).segment
            assert (line.latent, line.prompt) == (segment == "latent", segment == "prompt")


def test_the_staging_audit_can_disagree_but_names_no_carrier_of_its_own():
    parts = {"latent_v": 1, "latent_k": 0, "prompt_v": 0, "prompt_k": 0, "full_v": 1, "full_k": 0}
    unwritten = made_up(0, 0.9, **parts | {"latent_v": 0})
    unwritten.loc[unwritten["measure"].str.startswith("prompt"), "decoded_win"] = False
    runs = [made_up(1, 0, **parts), made_up(1, 0, **parts | {"prompt_v": 0.9})]
    runs += [unwritten, made_up(0.5, 0, **parts)]
    audit = audits.staged_agreement(digest(rows, {}) for rows in runs)
    assert list(audit["staged"]) == ["latent v", "latent v", "none", "none"]
    assert list(audit["full_grid"]) == ["latent v", "unclear", "none", "unclear"]
    assert list(audit["against"]) == ["", "prompt v", "", "latent v"]


def test_errors_by_n_follow_the_binomial_distribution():
    """One rate of 0.85 decides. Below the floor it is a miss; planted elsewhere, a false call."""
    rows = rows_with({"clean": 1, "clean oracle": 1, "latent kv": 0.85, "prompt kv": 0})
    verdict = replace(digest(rows, {}).judge(), rows=rows)
    for segment, called in {"latent": "exact", "prompt": "false call"}.items():
        table = errors_by_n(verdict, {"segment": segment, "layers": [9]}, draws=120)
        shares = table.pivot_table("draws", "n", "outcome", "sum", fill_value=0) / 120
        expected = binom.sf(np.ceil(0.8 * shares.index) - 1, shares.index, 0.85)
        assert set(shares) == {called, "miss"} and np.allclose(shares.sum(axis=1), 1)
        assert (abs(shares[called] - expected) < 3 * np.sqrt(expected * (1 - expected) / 120)).all()


SIZES = {"apart": [1] * 32, "even": [8] * 16, "uneven": [1] * 40 + [2] * 10 + [20] * 3}


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("agreement", [0, 0.5, 1])
def test_intervals_cover_the_truth_however_pairs_cluster(sizes, agreement):
    random, units = np.random.default_rng(1), np.repeat(range(len(SIZES[sizes])), SIZES[sizes])

    def draw():
        shared = random.random(len(units))[units]
        return np.where(
            random.random(len(units)) < agreement**0.5, shared, random.random(len(units))
        )

    covered = []
    for _ in range(400):
        first, second = draw(), draw()
        intervals = {
            0.8: rate_interval(first < 0.8, units),
            0.3: difference_interval(first < 0.8, second < 0.5, units),
            0.1: difference_interval(first < 0.8, first < 0.7, units),
            0.5: mean_interval(first, units),
        }
        covered.append([low <= truth <= high for truth, (low, high) in intervals.items()])
    assert np.mean(covered, 0).min() >= 0.92


def test_the_rule_counts_clusters_and_not_rows():
    rows = made_up(0.9, 0)
    apart, clustered = (judge(from_rows(rows.assign(unit=rows["pair"] // k))) for k in (1, 10))
    check = clustered.check("transfers", Patch())
    assert (check.low, check.high) == pytest.approx((0.596, 0.982), abs=1e-3)  # Wilson, 9 of 10
    assert clustered.borderline and not apart.borderline


def test_a_difference_uses_only_the_pairs_that_both_measures_ran_on():
    rows = rows_with({"latent kv": 0.5, "latent kv, from random": 0.2})
    rows = rows[(rows["measure"] == "latent kv") | (rows["pair"] < 40)]
    gap = from_rows(rows).difference(Measure(Patch()), Measure(Patch(source="random")))
    assert (gap.value, gap.n) == (0.5, 40)
