"""The rule on made-up evidence, one step at a time. The paper's own calls are in its notebook."""

import numpy as np
import pandas as pd
import pytest

from scit import InputError
from scit.rules.carrier_rules import judge
from scit.rules.evidence import Evidence
from scit.rules.verdicts import Thresholds

GATE = {"clean (decoded)": 1, "clean oracle (decoded)": 1, "clean": 1}
LATENT = GATE | {"latent kv": 1, "prompt kv": 0}
JOINT = GATE | {"latent kv": 0.5, "prompt kv": 0, "latent kv+h": 1, "prompt kv+h": 0.4, "h": 0.3}


def call(rates, n=1000, **options):
    table = pd.DataFrame({"measure": list(rates), "rate": list(rates.values()), "n": n})
    return judge(Evidence.from_rates(table), **options)


@pytest.mark.parametrize(
    "rates, segment, reason",
    [
        (LATENT, "latent", None),
        (GATE | {"latent kv": 0.25, "prompt kv": 0.8}, "prompt", None),
        (LATENT | {"clean oracle (decoded)": 0.79}, None, "Competence"),
        ({"latent kv": 1, "prompt kv": 0}, None, "must run"),
        (GATE | {"latent kv": 1}, None, "must run"),
        (LATENT | {"prompt kv": 0.26}, None, "not localised"),
        (LATENT | {"latent kv (decoded)": 0.79}, None, "not localised"),
        (GATE | {"latent kv": 0.5, "prompt kv": 0.5, "full kv": 1}, None, "not localised"),
        (JOINT, "latent", None),
        (JOINT | {"prompt kv+h": 0.8}, None, "not localised"),
        (JOINT | {"prompt kv": 0.3}, None, "not localised"),
        (JOINT | {"h": 0.8}, None, "hidden state is the carrier"),
        (LATENT | {"latent kv, from random": 0.58}, "latent", None),
        (LATENT | {"latent kv": 0.95, "latent kv, from random": 0.7}, "latent", None),
        (LATENT | {"latent kv, from random": 0.76}, None, "random source"),
    ],
)
def test_the_call(rates, segment, reason):
    verdict = call(rates)
    assert verdict.segment == segment
    assert (
        verdict.status
        == {"latent": "active_carrier", "prompt": "carrier_shift", None: "no_call"}[segment]
    )
    assert (
        (reason in verdict.no_call_reason and verdict.remedy)
        if reason
        else not verdict.no_call_reason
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
    assert "Not run: latent kv decodes" in " ".join(verdict.explain())


def test_the_rule_asks_for_one_stage_at_a_time():
    def wanted(rates, **options):
        return set(map(str, call(rates, **options).wanted))

    assert wanted({}) == {"clean (decoded)", "clean oracle (decoded)"}
    assert wanted(GATE | {"clean (decoded)": 0.1}) == set()
    assert wanted(GATE) == {"latent kv", "prompt kv", "full kv"}
    assert wanted(GATE, unavailable=["prompt kv"]) == {"latent kv", "full kv"}
    later = wanted(LATENT | {"full kv": 1, "latent kv (decoded)": 1})
    assert {"latent k", "latent v"} <= later and not {"prompt k", "prompt v"} & later


def test_borderline_follows_the_interval_and_the_call_follows_the_point():
    rates = LATENT | {"latent kv": 0.85}
    few, many = call(rates, n=40), call(rates, n=1000)
    assert few.segment == many.segment == "latent" and few.borderline and not many.borderline


def test_partial_necessity_resamples_pairs():
    """Five pairs lost and none gained is clear when paired, and not when the rates stand alone."""
    wins = {
        name: np.full(100, bool(rate)) for name, rate in LATENT.items() if "decoded" not in name
    }
    wins |= {"clean oracle": np.full(100, True)}
    wins |= {
        "latent kv, from corruption": np.arange(100) < 55,
        "prompt kv, from corruption": np.arange(100) < 60,
    }
    rows = pd.concat(
        pd.DataFrame({"measure": name, "pair": range(100), "target_win": w})
        for name, w in wins.items()
    )
    rows = rows.assign(own_win=False, decoded_win=rows["target_win"]).sample(frac=1, random_state=0)
    assert judge(Evidence.from_rows(rows)).necessity == "partial"
    assert call(GATE | {name: w.mean() for name, w in wins.items()}, n=100).necessity == "none"


def test_thresholds_are_parameters():
    rates = LATENT | {"latent kv": 0.77}
    assert call(rates).segment is None
    assert call(rates, thresholds=Thresholds(floor=0.75)).segment == "latent"
    with pytest.raises(InputError, match="from 0 to 1"):
        Thresholds(floor=80)
