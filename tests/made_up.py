"""Rows and evidence with rates that are known beforehand. Measures go by their short names."""

import numpy as np
import pandas as pd

from scit.results.upgrading import keyed
from scit.study.evidence import from_rates
from scit.study.labels import measure_named


def evidence_with(rates, n=1000):
    return from_rates({measure_named(name): (rate, n) for name, rate in rates.items()})


def rows_with(rates, n=100):
    """Rows in which each measure wins on its first pairs, and decodes as it scores."""
    rows = pd.DataFrame({"measure": np.repeat(list(rates), n), "pair": list(range(n)) * len(rates)})
    wins = rows["pair"] < (n * rows["measure"].map(rates)).round()
    outcomes = dict.fromkeys(("target_win", "own_win", "decoded_win"), wins)
    rest = {"margin": 0.0, "recipient_drop": 0.0, "tie": False, "near_tie": False}
    return keyed(rows.assign(**outcomes, **rest))
