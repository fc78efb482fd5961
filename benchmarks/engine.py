"""The engine against the baseline and against itself, each comparison within one run.

    python benchmarks/engine.py [PART ...] [--share 0.5] [--questions test.jsonl]

screening   128 questions on SmolLM2-360M, each in soft tokens to its own stop, against the baseline
written     8 questions and 1,000 written tokens on SmolLM2-135M, against transformers' generate
operators   how many one patch issues on pairs of unequal length, 64 pairs against 16
grids       three grids of patches on GPT-2, against the baseline
soft        64 questions and 64 soft tokens on SmolLM2-360M, against the baseline
store       a GPT-2 verdict with room for 20 clean rollouts, against unlimited room
candidates  1,000 four-token candidates, against 100
llama       the three grids on SmolLM2-135M
fused       the fused GPT-2 block, against the model's own
bfloat16    its gain in speed over float32, and how often it changes a win

scit's times include packing its weights. The baseline's do not. The two take turns, and the
fastest run of each counts. Nothing is remembered from earlier runs.
"""

import argparse
import os
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import baseline
import numpy as np
import pandas as pd
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.pytorch_utils import Conv1D

import scit
from scit.engine import read_answer
from scit.engine.requests import entry_bytes
from scit.models import LatentModel, backbones
from scit.models.kernels import PackedLinear
from scit.models.scratch import scratch_model
from scit.pair_files import read_questions

os.environ["SCIT_CACHE"] = "off"
TRAINED = Path(__file__).parents[1] / "data" / "codi-gpt2-arithmetic"
GRIDS = ("segments", "localization", "heads")

cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
cli.add_argument("parts", nargs="*", metavar="PART", help="default: all")
cli.add_argument("--share", type=float, default=1, help="of each part's pairs or questions")
cli.add_argument(
    "--questions", help="a file for `screening`, `soft` and `written`, such as SVAMP.json"
)
cli.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="for the first two")
cli.add_argument("--tokens", type=int, default=1000, help="for `written`")
cli.add_argument("--repeats", type=int, default=2, help="turns each, against the baseline")
cli.add_argument("--threads", type=int, default=torch.get_num_threads())
cli.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
options = cli.parse_args()
clock = time.process_time if options.cpu_time else time.perf_counter


def some(count: int) -> int:
    return max(round(options.share * count), 1)


def timed(job: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    began = clock()
    return job(*arguments), clock() - began


def counted(model: LatentModel, job: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
    """A job's result, its seconds, its linear layers' TFLOP, and scit's seconds in those."""
    work, inside, packed = [0], [0.0], PackedLinear.__call__

    def count(x: torch.Tensor, weight: torch.Tensor) -> None:
        work[0] += 2 * x.shape[:-1].numel() * weight.numel()

    def product(layer: PackedLinear, x: torch.Tensor, residual: Any = None) -> torch.Tensor:
        count(x, layer.weight)
        y, seconds = timed(packed, layer, x, residual)
        inside[0] += seconds
        return y

    layers = [m for m in model.lm.modules() if isinstance(m, torch.nn.Linear | Conv1D)]
    for layer in (layer for layer in layers if "forward" in vars(layer)):  # the baseline's
        layer._forward_pre_hooks.clear()
        layer.register_forward_pre_hook(lambda module, given: count(given[0], module.weight))
    with patch.object(PackedLinear, "__call__", product):
        result, seconds = timed(job, model, *arguments)
    return result, seconds, work[0] / 1e12, inside[0]


def in_turns(*jobs: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """The fastest run of each job, which is given as the arguments of `counted`."""
    turns = [[counted(*job) for job in jobs] for _ in range(options.repeats)]
    return [min(runs, key=lambda run: run[1]) for runs in zip(*turns, strict=True)]


def beside(theirs: tuple[Any, ...], ours: tuple[Any, ...]) -> dict[str, float]:
    """`ceiling` is the ratio if all but scit's matrix products took no time."""
    times = {"baseline s": theirs[1], "scit s": ours[1], "ratio": theirs[1] / ours[1]}
    work = {"TFLOP": ours[2], "less arithmetic": theirs[2] / ours[2]}
    return times | work | {"time in products": ours[3] / ours[1], "ceiling": theirs[1] / ours[3]}


def show(title: str, rows: list[dict[str, Any]]) -> None:
    print(
        f"{title}\n{pd.DataFrame(rows).to_string(index=False, float_format='%.2f')}\n", flush=True
    )


def grids(backbone: str = baseline.GPT2) -> None:
    model, rows = baseline.stock(backbone), []
    plain = baseline.with_onednn(model)
    pairs, patches = baseline.grid("segments", model)
    baseline.batched(plain, pairs[:1], patches[:1]), scit.interchange(model, pairs[:1], patches[:1])
    for name in GRIDS:
        pairs, patches = baseline.grid(name, model)
        pairs = pairs[: some(len(pairs))]
        theirs, ours = in_turns(
            (plain, baseline.batched, pairs, patches), (model, scit.interchange, pairs, patches)
        )
        scores = ours[0][[f"logp_{label}" for label in pairs[0].candidates]].to_numpy()
        difference = np.abs(scores - theirs[0].flatten(0, 1).numpy()).max()
        assert difference < 2e-3, f"the scores differ by {difference}"
        label = {"grid": f"{name}, {len(patches)} x {len(pairs)}"}
        rows.append(label | beside(theirs, ours) | {"scores differ by": f"{difference:.0e}"})
    mean = statistics.geometric_mean(row["ratio"] for row in rows)
    show(f"{backbone}: the geometric mean of the ratios is {mean:.2f}", rows)


def llama() -> None:
    grids(baseline.LLAMA)


def questions(count: int) -> list[str]:
    """From the given file; or else made up, with about the lengths of GSM8K's."""
    if options.questions:
        return [problem.prompt for problem in read_questions(options.questions)[:count]]
    rng, lengths = random.Random(0), statistics.NormalDist(4.0, 0.38)
    names, things = ["Ann", "Bob", "Eve", "Tom", "Joy", "Max"], ["pens", "eggs", "cups", "hats"]

    def fact() -> str:
        return f"{rng.choice(names)} buys {rng.randint(10, 99)} {rng.choice(things)}."

    tokens = np.exp([lengths.inv_cdf((place + 0.5) / count) for place in range(count)])
    return [
        " ".join(fact() for _ in range(round(n / 7) - 1)) + " How many are there?" for n in tokens
    ]


def soft() -> None:
    model, asked = baseline.soft_thinker(options.model), questions(some(64))
    theirs, ours = in_turns(
        (baseline.with_onednn(model), baseline.soft_answers, asked),
        (model, lambda model: scit.Engine(model).answer(asked)),
    )
    same = sum(a == b for a, b in zip(theirs[0], ours[0], strict=True))
    show(f"Soft tokens, {len(asked)} questions", [beside(theirs, ours) | {"same reply": same}])


def screening() -> None:
    model, asked = scit.load(options.model, latent="soft", dtype="float32"), questions(some(128))
    model = replace(model, format=replace(model.format, max_tokens=6))
    theirs, ours = in_turns(
        (baseline.with_onednn(model), baseline.screened, asked),
        (model, lambda model: scit.Engine(model).answer(asked)),
    )
    said = [[read_answer(model, text, "0") for text in run[0]] for run in (theirs, ours)]
    same = sum(a == b for a, b in zip(*said, strict=True))
    show(f"Screening {len(asked)} questions", [beside(theirs, ours) | {"same answer": same}])


def written() -> None:
    model = scit.load(baseline.LLAMA, latent="text", dtype="float32")
    model, asked = replace(model, steps=options.tokens, stop=None), questions(some(8))
    theirs, ours = in_turns(
        (baseline.with_onednn(model), baseline.generated, asked),
        (model, lambda model: scit.Engine(model).latents(asked)),
    )
    embed = model.lm.get_input_embeddings()
    same = sum(torch.equal(embed(ids), fed) for ids, fed in zip(theirs[0], ours[0], strict=True))
    title = f"Writing {options.tokens:,} tokens for {len(asked)} questions"
    show(title, [beside(theirs, ours) | {"same text": same}])


class Operators(TorchDispatchMode):
    """Counts the operators that are not views. On a GPU each is a launch or a copy."""

    count = 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.count += not operator.is_view
        return operator(*args, **(kwargs or {}))


def operators() -> None:
    """On a small Llama, whose 64 pairs are one batch here, as a large one's are on a GPU."""
    model, rows = scratch_model(["a b"], architecture="llama", width=32), []
    for count in (16, 64):
        cases = [
            scit.Case("a " * (20 + place % 40), oracle="b " * (20 + place * 7 % 41))
            for place in range(count)
        ]
        engine, asked = scit.Engine(model), (cases, [scit.Patch()], [["5", "7"]] * count)
        engine.scores(*asked)
        with Operators() as issued:
            engine.scores(*asked)
        rows.append({"pairs": count, "operators": issued.count})
        rows[-1]["ratio"] = issued.count / rows[0]["operators"]
    show("One patch on pairs of unequal length", rows)


def store() -> None:
    model, rows = scit.load(TRAINED), []
    gate = scit.Thresholds(competence=0.5)  # so that a small share reaches every stage too
    rollout = entry_bytes(model) * (
        len(model.prompt_ids(scit.make_pairs("balls", 1)[0].source)) + 6
    )
    for room, size in {"unlimited": 2**40, "20 rollouts": 20 * rollout}.items():
        engine = scit.Engine(model, store_bytes=size)
        verdict, seconds = timed(
            lambda e: scit.diagnose(e, "balls", some(128), thresholds=gate), engine
        )
        rows.append({"room": room, "s": seconds, "rolled out": engine.store.computed})
        rows[-1] |= {"ratio": seconds / rows[0]["s"], "rows": len(verdict.rows)}
    show(f"A GPT-2 verdict on {some(128)} pairs", rows)


def candidates() -> None:
    model, rng, rows = (
        scratch_model(["a b"], context=512, largest_number=1200),
        random.Random(0),
        [],
    )
    patches = [scit.Patch(), scit.Patch(segment="prompt"), scit.Patch(component="v")]
    for count, tokens in (100, 4), (1000, 4), (1000, 10):
        labels = ["counterfactual", "recipient", *(f"d{i}" for i in range(count - 2))]
        numbers = ([i, *rng.sample(range(999), tokens - 1)] for i in range(count))
        answers = dict(zip(labels, (" ".join(map(str, row)) for row in numbers), strict=True))
        pairs = [scit.Pair(f"a {k}", f"b {k}", answers) for k in range(2)]
        seconds = min(timed(scit.interchange, model, pairs, patches)[1] for _ in range(3))
        rows.append({"candidates": count, "tokens": tokens, "s": seconds})
        rows[-1]["ratio"] = seconds / rows[0]["s"]
    show("Many candidates", rows)


def fused() -> None:
    model, seconds = baseline.stock(baseline.GPT2), {}
    pairs, patches = baseline.grid("localization", model)
    scit.interchange(model, pairs[:1], patches[:1])
    for name, allowed in {"fused s": backbones.can_fuse, "own s": lambda base: False}.items():
        with patch.object(backbones, "can_fuse", allowed):
            engine = scit.Engine(model)
        assert engine.backbone.fused == (name == "fused s")
        seconds[name] = timed(engine.interchange, pairs[: some(16)], patches)[1]
    show("GPT-2's blocks", [seconds | {"ratio": seconds["own s"] / seconds["fused s"]}])


def bfloat16() -> None:
    models = [scit.load(TRAINED, dtype=dtype) for dtype in ("float32", "bfloat16")]
    pairs, patches = baseline.grid("segments", models[0])
    pairs = scit.make_pairs("balls", some(64), model=models[0])
    engines = [scit.Engine(model) for model in models]
    (exact, slow), (rough, fast) = (timed(e.interchange, pairs, patches) for e in engines)
    changed = exact["target_win"] != rough["target_win"]
    row = {"float32 s": slow, "bfloat16 s": fast, "gain": slow / fast, "rows": len(exact)}
    row |= {"wins changed": changed.sum(), "of those, near ties": rough["near_tie"][changed].sum()}
    show(
        "bfloat16", [row | {"mean margin error": (exact["margin"] - rough["margin"]).abs().mean()}]
    )


if __name__ == "__main__":
    every = screening, written, operators, grids, soft, store, candidates, llama, fused, bfloat16
    parts = {part.__name__: part for part in every}
    if unknown := set(options.parts) - parts.keys():
        cli.error(f"there is no part {unknown.pop()}; choose from {', '.join(parts)}")
    torch.set_num_threads(options.threads)
    for part in options.parts or parts:
        parts[part]()
