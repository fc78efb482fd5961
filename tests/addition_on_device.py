"""Every stage of the convergence study on the pretend device, against the CPU. Run as a script."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pretend_device  # noqa: F401

from scit.addition import cell
from scit.addition.protocol import MINIATURE, load_protocol
from scit.addition.runs import probe_runs, train_runs
from scit.addition.substitution import load_substitution

settings = replace(load_substitution(), steps=1, donors={"adder": "independent_b"})
cell.load_substitution = lambda: settings
protocol, found = load_protocol(MINIATURE | {"epochs": 2}), {}
for device in ("cpu", "pretend"):
    cast = cell.cell_runs(Path(sys.argv[1], device), protocol, 0, 0)
    runs = [run for run in cast if run.name.startswith("independent")]
    train_runs(runs, device)
    probe_runs(runs, device)
    found[device] = cell.measure(runs, False, device)
assert list(found["cpu"]) == ["similarities", "cores", "substitutions", "lookaheads", "runs"]
for name, table in found["cpu"].items():
    ours, theirs = (one.select_dtypes("number") for one in (table, found["pretend"][name]))
    assert len(ours) and np.allclose(ours, theirs, atol=0.02, equal_nan=True), name
