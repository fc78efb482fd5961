"""Time to a verdict, how cost grows with the pairs, and every other feature.

python benchmarks/verdict.py [quick] [known] [growth] [features] [large]
"""

import multiprocessing
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import scit
from scit.checkpoints.folders import empty_lm
from scit.locations import bundled_models
from scit.stats import bootstrap

POOLED = "balls+books+coins"
NINE = [scit.Patch(None, s, c) for s in ("latent", "prompt", "full") for c in ("k", "v", "kv")]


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
    staged = seconds(lambda: found.append(scit.diagnose(engine, POOLED, 256, seed)))
    skipped = [patch for patch in NINE if str(patch) not in set(found[0].rows["measure"])]
    rest = seconds(partial(engine.interchange, scit.make_pairs(POOLED, 256, seed, model), skipped))
    fast = seconds(lambda: found.append(scit.diagnose(model, POOLED, 256, seed, quick=True)))
    calls = [(v.segment, v.needs_hidden, v.component, v.necessity, v.no_call_kind) for v in found]
    assert calls[0] == calls[1]
    return staged + rest, staged, fast, found[1].about["n_used"]


def quick() -> None:
    for name in (*bundled_models(), Path(__file__).parents[1] / "data" / "codi-gpt2-arithmetic"):
        model = scit.load(name)
        scit.diagnose(model, POOLED, 4, 9, quick=True)
        seeds = range(3 if name in bundled_models() else 1)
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
    return taken, before, peak_megabytes(), table / 2**20, engine.store.kept.currsize / 2**20


def growth() -> None:
    for count in (1024, 10240):
        line = "{:,} pairs: {:.2f} s; MB before {:.0f}, peak {:.0f}, table {:.0f}, store {:.0f}"
        print(line.format(count, *in_a_new_process(grown, count)))


def billion() -> tuple[float, float]:
    import torch
    from transformers import AutoConfig

    from scit.locations import known_backbones
    from scit.models import codi_projection

    small, about = (
        scit.load("tiny-latent-tail"),
        known_backbones()["meta-llama/Llama-3.2-1B-Instruct"],
    )
    lm = empty_lm(AutoConfig.for_model(**about["config"]), torch.float32).requires_grad_(False)
    for weight in lm.parameters():
        weight.uniform_(-0.03, 0.03) if weight.ndim > 1 else weight.fill_(1)
    model = scit.LatentModel(lm, small.tokenizer, small.format, 6, codi_projection(2048))
    open_gate = scit.Thresholds(competence=0, teacher_forced=True)
    return seconds(lambda: scit.diagnose(model, n=16, thresholds=open_gate)), peak_megabytes()


def large() -> None:
    print(
        "1B-shaped, staged, 16 pairs: {:.0f} s, peak {:.0f} MB".format(*in_a_new_process(billion))
    )


def features() -> None:
    def command(*words: Any) -> Callable[[], Any]:
        program = Path(sys.executable).with_name("scit")
        return lambda: subprocess.run([program, *map(str, words)], check=True, capture_output=True)

    model, patch, corrupt = scit.load(), [scit.Patch()], [scit.Patch(source="corruption")]
    pairs, verdict = scit.make_pairs("coins", 1024), scit.diagnose(model, "coins")
    with tempfile.TemporaryDirectory() as name:
        out = Path(name)
        scit.save_result(verdict, out / "warm")
        jobs = {
            "scit --help": command("--help"),
            "scit list": command("list"),
            "scit run": command("run", "--out", out / "run"),
            "scit run --full": command("run", "--full", "--out", out / "full"),
            "scit grid smoke": command("grid", "smoke", "--out", out / "grid"),
            "scit grid smoke, finished": command("grid", "smoke", "--out", out / "grid"),
            "load the default model": scit.load,
            "make 1,024 pairs": lambda: scit.make_pairs("books", 1024, model=model),
            "diagnose, 16 pairs": lambda: scit.diagnose(model, "books", 16),
            "diagnose, 1,024 pairs": lambda: scit.diagnose(model, "books", 1024),
            "corrupt 1,024 pairs": lambda: scit.interchange(model, pairs, corrupt),
            "decode 1,024 pairs": lambda: scit.decode(model, pairs, patch),
            "sample 1,024 pairs 5 times": lambda: scit.decode(model, pairs, patch, scit.Sampling()),
            "bootstrap 10,000 values": lambda: bootstrap(np.arange(10_000)),
            "write a result and its report": lambda: scit.save_result(verdict, out / "report"),
            "train 100 updates": lambda: scit.train("tiny-latent-tail", out / "model", updates=100),
        }
        for label, job in jobs.items():
            print(f"{label}: {seconds(job):.2f} s", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (quick, known, growth, features, large)}
    for part in sys.argv[1:] or parts:
        parts[part]()
