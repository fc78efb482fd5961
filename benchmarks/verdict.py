"""Time to a verdict, how cost grows with the pairs, and every other call from Python.

python benchmarks/verdict.py [quick] [known] [growth] [features] [large] [--share 0.25]

`--share` scales the pairs of `quick`, `growth` and `large`, and the large inputs of `features`.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from commands import word_problems

import scit
from scit.solution_graphs import graph_pairs
from scit.stats import bootstrap

os.environ["SCIT_CACHE"] = "off"
POOLED = "balls+books+coins"
NINE = [scit.Patch(None, s, c) for s in ("latent", "prompt", "full") for c in ("k", "v", "kv")]


cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
cli.add_argument("parts", nargs="*", metavar="PART", help="default: all")
cli.add_argument("--share", type=float, default=1)
options = cli.parse_args()


def some(count: int) -> int:
    return max(round(options.share * count), 16)


def seconds(job: Callable[[], Any]) -> float:
    began = time.perf_counter()
    job()
    return time.perf_counter() - began


def in_a_new_process(job: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def three_ways(model: Any, seed: int) -> tuple[float, ...]:
    """Seconds for the whole grid, the staged run and the quick one; and the most pairs it used.

    The whole grid is the staged run, plus those of the nine configurations that it skipped.
    """
    engine, found = scit.Engine(model), []
    staged = seconds(lambda: found.append(scit.diagnose(engine, POOLED, some(256), seed)))
    skipped = [patch for patch in NINE if patch.key not in set(found[0].rows["key"])]
    rest = seconds(
        partial(engine.interchange, scit.make_pairs(POOLED, some(256), seed, model), skipped)
    )
    fast = seconds(lambda: found.append(scit.diagnose(model, POOLED, some(256), seed, quick=True)))
    calls = [(v.segment, v.needs_hidden, v.component, v.necessity, v.no_call_kind) for v in found]
    assert calls[0] == calls[1]
    return staged + rest, staged, fast, found[1].about["n_used"]


def quick() -> None:
    tiny = ("tiny-latent-tail", "tiny-natural", "tiny-prompt-prefix")
    for name in (*tiny, Path(__file__).parents[1] / "data" / "codi-gpt2-arithmetic"):
        model = scit.load(name)
        scit.diagnose(model, POOLED, 4, 9, quick=True)
        seeds = range(3 if name in tiny else 1)
        grid, staged, fast, used = np.mean([three_ways(model, seed) for seed in seeds], 0)
        print(f"{model.name}: nine {grid:.2f} s, staged {staged:.2f} s, quick {fast:.2f} s", end="")
        print(f" ({grid / staged:.1f}x, {grid / fast:.1f}x), on {used:.0f} pairs", flush=True)


def known() -> None:
    """The same on the calibration's models, which `make findings STUDIES=calibration` trains."""
    ratios = []
    for folder in sorted(Path(__file__).parents[1].glob("outputs/calibration/cells/*/model")):
        model = scit.load(folder)
        scit.diagnose(model, POOLED, 4, 9, quick=True)
        grid, _, fast, used = three_ways(model, 0)
        ratios.append(grid / fast)
        print(f"{folder.parent.name[:-17]}: {ratios[-1]:.1f}x, on {used} pairs", flush=True)
    if ratios:
        mean, met = statistics.geometric_mean(ratios), sum(ratio >= 3 for ratio in ratios)
        print(f"geometric mean {mean:.1f}x; 3x or more on {met} of {len(ratios)}")


def grown(count: int) -> tuple[float, ...]:
    model = scit.load("tiny-latent-tail")
    pairs = scit.make_pairs("balls[P=2..45,B=2..45]", count)
    scit.interchange(model, pairs[:64], NINE)
    engine, tables, before = scit.Engine(model, store_bytes=64 * 2**20), [], peak_megabytes()
    taken = seconds(lambda: tables.append(engine.interchange(pairs, NINE)))
    table = tables[0].memory_usage(deep=False).sum()
    return taken, before, peak_megabytes(), table / 2**20, engine.store.size / 2**20


def growth() -> None:
    for count in (some(1024), some(10240)):
        line = "{:,} pairs: {:.2f} s; MB before {:.0f}, peak {:.0f}, table {:.0f}, store {:.0f}"
        print(line.format(count, *in_a_new_process(grown, count)))


def real_size(count: int) -> tuple[float, ...]:
    model = scit.load(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct", latent="soft", steps=32, dtype="float32"
    )
    with tempfile.TemporaryDirectory() as folder:
        pairs, _ = graph_pairs(
            word_problems(Path(folder, "sums.jsonl"), 4 * count), 0, model, count
        )
    engine, open_gate = scit.Engine(model), scit.Thresholds(competence=0, teacher_forced=True)
    taken = seconds(lambda: scit.diagnose(engine, pairs, thresholds=open_gate))
    return len(pairs), taken, engine.store.computed, peak_megabytes()


def large() -> None:
    line = "SmolLM2-1.7B, 32 soft tokens, {} pairs: {:.0f} s, {} rollouts, peak {:.0f} MB"
    print(line.format(*in_a_new_process(real_size, some(16))))


def features() -> None:
    model, chain, many = scit.load(), scit.load("tiny-chain"), some(1024)
    patch, corrupt = [scit.Patch()], [scit.Patch(source="corruption")]
    pairs, verdict = scit.make_pairs("coins", many), scit.diagnose(model, "coins")
    full = scit.diagnose(model, "coins", 32, full=True)
    with tempfile.TemporaryDirectory() as name:
        out = Path(name)
        scit.save_result(verdict, out / "warm")
        problems = word_problems(out / "sums.jsonl", many)
        jobs = {
            "load the default model": scit.load,
            f"make {many} pairs": lambda: scit.make_pairs("books", many, model=model),
            f"pairs from {many} word problems": lambda: graph_pairs(problems),
            f"corrupt {many} pairs": lambda: scit.interchange(model, pairs, corrupt),
            f"decode {many} pairs": lambda: scit.decode(model, pairs, patch),
            "sample them 5 times": lambda: scit.decode(model, pairs, patch, scit.Sampling()),
            "bootstrap 10,000 values": lambda: bootstrap(np.arange(10_000)),
            "write a result and its report": lambda: scit.save_result(verdict, out / "report"),
            "the same, with the battery": lambda: scit.save_result(full, out / "battery"),
            "train 100 updates": lambda: scit.train("tiny-latent-tail", out / "model", updates=100),
        }
        for n in (32, many):
            jobs[f"diagnose, {n} pairs"] = partial(scit.diagnose, model, "books", n)
            jobs[f"diagnose, {n} solved"] = partial(scit.diagnose, model, "books", n, solved=True)
            jobs[f"usage, {n} problems"] = partial(scit.usage, chain, n=n)
            jobs[f"trace, {n} pairs"] = partial(scit.trace, chain, n=n)
        for label, job in jobs.items():
            print(f"{label}: {seconds(job):.2f} s", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (quick, known, growth, features, large)}
    if unknown := set(options.parts) - parts.keys():
        cli.error(f"there is no part {unknown.pop()}; choose from {', '.join(parts)}")
    for part in options.parts or parts:
        parts[part]()
