"""The engine against the batched baseline, on the three grids, in one run.

python benchmarks/engine.py [--backbone gpt2|llama] [--threads N] [--share 0.5]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import pandas as pd
import torch
from baseline import GPT2, LLAMA, batched, grid, stock
from transformers.pytorch_utils import Conv1D

from scit.engine import interchange
from scit.models import LatentModel
from scit.models.kernels import PackedLinear


def matrix_rate() -> float:
    """The best GFLOP/s that this machine reaches on a large float32 product."""
    x, weight = torch.randn(1024, 768), torch.randn(3072, 768)
    times = []
    for layer in (PackedLinear(weight), partial(torch.nn.functional.linear, weight=weight)):
        for _ in range(60):
            began = time.perf_counter()
            layer(x)
            times.append(time.perf_counter() - began)
    return 2 * x.numel() * len(weight) / min(times) / 1e9


def measure(model: LatentModel, job: Callable[[], Any]) -> tuple[Any, float, float, float]:
    """A job's result, its seconds, its linear layers' GFLOP, and scit's seconds in those."""
    work, inside, packed = [0], [0.0], PackedLinear.__call__

    def count(x: torch.Tensor, weight: torch.Tensor) -> None:
        work[0] += 2 * x.shape[:-1].numel() * weight.numel()

    def counted(layer: PackedLinear, x: torch.Tensor, residual: Any = None) -> torch.Tensor:
        count(x, layer.weight)
        began = time.perf_counter()
        y = packed(layer, x, residual)
        inside[0] += time.perf_counter() - began
        return y

    layers = (m for m in model.lm.modules() if isinstance(m, torch.nn.Linear | Conv1D))
    hooks = [m.register_forward_pre_hook(lambda m, x: count(x[0], m.weight)) for m in layers]
    with patch.object(PackedLinear, "__call__", counted):
        began = time.perf_counter()
        result, seconds = job(), time.perf_counter() - began
    for hook in hooks:
        hook.remove()
    return result, seconds, work[0] / 1e9, inside[0]


def compare(model: LatentModel, name: str, share: float, peak: float) -> dict[str, Any]:
    pairs, patches = grid(name, model)
    pairs = pairs[: max(1, round(share * len(pairs)))]
    theirs, slow, their_work, _ = measure(model, lambda: batched(model, pairs, patches))
    rows, fast, work, inside = measure(model, lambda: interchange(model, pairs, patches))
    ours = torch.tensor(rows[[f"logp_{label}" for label in pairs[0].candidates]].to_numpy())
    difference = (ours - theirs.flatten(0, 1)).abs().max().item()
    assert difference < 2e-3, f"the scores differ by {difference}"
    return {
        "grid": f"{name}, {len(patches)} x {len(pairs)}",
        "baseline/s": len(rows) / slow,
        "scit/s": len(rows) / fast,
        "ratio": slow / fast,
        "less work": their_work / work,
        "baseline GFLOP/s": their_work / slow,
        "scit GFLOP/s": work / fast,
        "TFLOP": work / 1000,
        "of peak": work / fast / peak,
        "time in products": inside / fast,
        "products of peak": work / inside / peak,
        "largest difference": f"{difference:.0e}",
    }


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--backbone", choices=["gpt2", "llama"], action="append")
    cli.add_argument("--threads", type=int, default=torch.get_num_threads())
    cli.add_argument("--share", type=float, default=1, help="of each grid's pairs")
    options = cli.parse_args()
    torch.set_num_threads(options.threads)
    for family in options.backbone or ["gpt2", "llama"]:
        latent, best = stock({"gpt2": GPT2, "llama": LLAMA}[family]), matrix_rate()
        compare(latent, "segments", 0.02, best)  # warms both up
        grids = ("segments", "localization", "heads")
        table = pd.DataFrame([compare(latent, name, options.share, best) for name in grids])
        print(f"{family}, {options.threads} threads, peak {best:.0f} GFLOP/s")
        print(table.to_string(index=False, float_format="%.2f"))
        print(f"geometric mean {statistics.geometric_mean(table['ratio']):.2f}\n", flush=True)
