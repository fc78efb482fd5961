"""A trace on GPT-2, against a plain batched scan that reruns the model for each site and variable.

python benchmarks/trace.py [all]

The plain scan is written on the public transformers API. It keeps a K/V cache, runs all pairs in
one batch, rolls the donors out once, and leaves out the pairs that do not count for a variable.
Each of its runs costs the same for a given variable, so by default every site is run for one
variable, in rotation, and the time is scaled up by the pairs left out. `all` runs them all.
"""

import sys
import time
from functools import cache, partial
from inspect import signature
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from transformers import DynamicCache

import scit
from scit.engine import read_answer
from scit.models import LatentModel
from scit.pairs.support import unseen_problems
from scit.questions.holding import counting, predictions
from scit.questions.traces import SITE
from scit.templates import Problem

MODEL, TASK, N = Path(__file__).parents[1] / "data" / "codi-gpt2-arithmetic", "balls", 24


class Rollout:
    """A batch of prompts of one length, taken through the latents by the model's own forward."""

    def __init__(self, model: LatentModel, problems: list[Problem]) -> None:
        self.model, self.cache, self.latents = model, DynamicCache(), list[Tensor]()
        ids = torch.tensor([model.prompt_ids(problem.prompt) for problem in problems])
        self.length, self.state = ids.shape[1], self.feed(model.lm.get_input_embeddings()(ids))

    def feed(self, x: Tensor) -> Tensor:
        base = self.model.lm.base_model
        name = "cache" if "cache" in signature(base.forward).parameters else "past_key_values"
        return base(inputs_embeds=x, **{name: self.cache}).last_hidden_state[:, -1:]

    def think(self, latent: Tensor | None = None) -> None:
        self.latents.append(self.model.projection(self.state) if latent is None else latent)
        self.state = self.feed(self.latents[-1])

    def take(self, donors: "Rollout", rows: list[int], slots: slice) -> None:
        for own, other in zip(self.cache.layers, donors.cache.layers, strict=True):
            for part in ("keys", "values"):
                getattr(own, part)[:, :, slots] = getattr(other, part)[rows, :, slots]

    def answer(self) -> list[str]:
        lm, text = self.model.lm, self.model.format
        ids, done = torch.tensor(text.closing).expand(len(self.state), -1), torch.tensor(False)
        written = list[Tensor]()
        while len(written) < text.max_tokens and not done.all():
            logits = lm.get_output_embeddings()(self.feed(lm.get_input_embeddings()(ids)))
            logits[..., list(text.banned)] = -torch.inf
            ids = logits.argmax(-1).masked_fill(done, text.end)
            written.append(ids)
            done = ids == text.end
        lines = torch.cat(written, 1).tolist()
        return [self.model.tokenizer.decode([i for i in ids if i != text.end]) for ids in lines]


def patched(problems: list[Problem], donors: Rollout, rows: list[int], site: Any) -> list[str]:
    """The replies to `problems[rows]`, with one site taken from their donors."""
    model, first = donors.model, problems[0]
    run = Rollout(model, [problems[row] for row in rows])
    if site.site == "prompt":
        span = model.token_span(first.prompt, first.fields[site.field])
        run.take(donors, rows, slice(span.start, span.stop))
    for step in range(1, model.steps + 1):
        kind, slot = site.site if site.site != "prompt" and site.latent == step else "", run.length
        if kind == "cut":
            run.take(donors, rows, slice(slot, slot + step - 1))
        run.think(donors.latents[step - 1][rows] if kind in ("h", "cut") else None)
        if kind == "entry":
            run.take(donors, rows, slice(slot + step - 1, slot + step))
    return run.answer()


@torch.no_grad()
def main(everything: bool) -> None:
    model = scit.load(MODEL, device="cpu")
    scit.trace(model, TASK, 2, seed=1, latents=[1], details=False)  # compiles the kernels
    began = time.perf_counter()
    traced = scit.trace(model, TASK, N, details=False)
    ours, pairs = time.perf_counter() - began, traced.pairs

    known = {problem.prompt: problem for problem in unseen_problems(TASK, len(pairs), 0, model)}
    recipients, sources = (
        [known[text] for text in pairs[side]] for side in ("recipient", "source")
    )
    began = time.perf_counter()
    donors = Rollout(model, sources)
    for _ in range(model.steps):
        donors.think()
    once, began = time.perf_counter() - began, time.perf_counter()

    counts, cells = counting(pairs), traced.table.query("n > 0")
    read = cache(partial(read_answer, model, expected=recipients[0].answer))
    place = cells.groupby(SITE, dropna=False, sort=False)
    turn = place.cumcount() == place.ngroup() % place["n"].transform("size")
    timed, rates, same = cells if everything else cells[turn], [], list[bool]()
    scanned = traced.rows.query("table == 'sites'")
    for cell in timed.itertuples():
        rows = list(pairs.index[counts[cell.variable]])
        replies = patched(recipients, donors, rows, cell)
        said = pd.Series([read(text) for text in replies], rows)
        own = scanned.merge(timed.loc[[cell.Index], SITE]).set_index("pair")["answer"]
        same += list(own[rows].fillna("") == said.fillna(""))
        hits = said == predictions(pairs)[cell.variable][rows]
        rates.append(hits[~pairs["chooses"][rows]].mean())
    whole, part = (table["variable"].map(counts.sum()).sum() for table in (cells, timed))
    plain = once + (time.perf_counter() - began) * whole / part

    gap = (timed["rate"] - rates).abs().max()
    assert sum(same) >= 0.99 * len(same), "Near ties aside, the two must give the same answers."
    print(f"{model.name}, {len(pairs)} pairs, {place.ngroups} sites, {counts.shape[1]} variables")
    print(f"plain scan {plain:.0f} s ({len(timed)} of {len(cells)} runs timed)")
    print(f"{sum(same)} of {len(same)} answers are the same; rates differ by at most {gap:.2f}")
    print(f"scit.trace {ours:.1f} s: {plain / ours:.1f}x")


if __name__ == "__main__":
    main("all" in sys.argv[1:])
