"""Head ranking by gradient screen, against patching every head.

    python benchmarks/heads.py [--pairs 4]

Prints seconds, their ratio, and how many of the exact scan's best 8 heads the screen's best 8
hold. "Cold" includes the clean rollouts, which both methods need; "warm" starts with them stored.
The stock model's effects are tiny, and so nearly linear: it tests speed, and the trained
models are the harder test of recall.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
from baseline import grid, stock

from scit.basics import data_path
from scit.checkpoints import load
from scit.engine import Engine
from scit.heads import head_scan, rank_heads, sites_of
from scit.models import LatentModel
from scit.pairs import Pair, make_pairs
from scit.patching import Patch

BUNDLED = ("tiny-latent-tail", "tiny-natural", "tiny-prompt-prefix")


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def compare(model: LatentModel, pairs: Sequence[Pair], carrier: Patch) -> pd.DataFrame:
    """One row for each number of heads that are confirmed exactly."""
    engine, rows = Engine(model, remember=False), []
    rank_heads(engine, make_pairs("books", len(pairs), 1, model), carrier)  # pack the weights
    prompts = [text for pair in pairs for text in (pair.recipient, pair.source)]
    _, clean = timed(lambda: engine.states(prompts))
    clean += timed(lambda: engine.interchange(pairs, [Patch(segment=None)]))[1]
    exact, slow = timed(lambda: head_scan(engine, pairs, carrier))
    for confirm in (4, 8, 16):
        ranking, fast = timed(lambda n=confirm: rank_heads(engine, pairs, carrier, n))
        rows.append(
            {"model": model.name, "heads": len(exact), "confirmed": confirm}
            | {"clean_s": clean, "exact_s": slow, "screened_s": fast}
            | {"warm_ratio": slow / fast, "cold_ratio": (clean + slow) / (clean + fast)}
            | {"top_8_found": len({*sites_of(exact)[:8]} & {*sites_of(ranking)[:8]})}
        )
    return pd.DataFrame(rows)


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--backbone", default="openai-community/gpt2")
    cli.add_argument("--pairs", type=int, default=16, help="up to 16")
    options = cli.parse_args()
    backbone, count = options.backbone, options.pairs
    model = replace(stock(backbone), name=backbone)
    tables = [compare(model, grid("heads", model)[0][:count], Patch(component="v"))]
    for name in (data_path("codi-gpt2-arithmetic"), *BUNDLED):
        model = load(name)
        segment = "latent" if model.name in ("tiny-latent-tail", "tiny-natural") else "prompt"
        tables.append(
            compare(model, make_pairs("balls", count, model=model), Patch(segment=segment))
        )
    print(pd.concat(tables).round(2).to_string(index=False))


if __name__ == "__main__":
    main()
