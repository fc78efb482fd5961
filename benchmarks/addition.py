"""Time the convergence study against the same work in ordinary PyTorch.

    python benchmarks/addition.py            # everything in full: about half an hour on two cores
    python benchmarks/addition.py --quick    # a sample of the baseline: about three minutes

The baseline trains one network at a time with fused Adam, and reruns the whole network for every
intervention. Training and signatures are timed on one thread. The cell is timed on every core, and
ours runs through `run_convergence`, so it includes starting the notebook and writing the report.
The tests use this baseline as their reference too.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scit.addition.domain import SUMS
from scit.addition.models import Transformers
from scit.addition.protocol import load_protocol
from scit.addition.signatures import signature
from scit.addition.study import run_convergence
from scit.addition.training import train

WIDTH, POSITIONS, SITES, HEADS, DROPOUT = 128, 5, 14, 4, 0.05
Edit = Callable[[int, Tensor], Tensor]


def plain_data(problems: np.ndarray) -> tuple[Tensor, Tensor]:
    """Inputs [example, position, 3] and answers [example, bit] for problems numbered 16 a + b."""
    a, b = torch.as_tensor(problems // 16), torch.as_tensor(problems % 16)
    left, right, total = (((n[:, None] >> torch.arange(POSITIONS)) & 1) for n in (a, b, a + b))
    final = (torch.arange(POSITIONS) == 4).expand_as(left)
    return torch.stack([left, right, final], -1).float(), total.float()


class PlainBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 512), nn.Linear(512, WIDTH)
        self.attention_dropout: nn.Module = nn.Dropout(DROPOUT)
        self.mlp_dropout: nn.Module = nn.Dropout(DROPOUT)

    def attention(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).view(len(x), POSITIONS, 3, HEADS, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.attention_dropout(self.out(mixed.transpose(1, 2).flatten(2)))

    def mlp(self, x: Tensor) -> Tensor:
        return self.mlp_dropout(self.down(F.gelu(self.up(self.mlp_norm(x)))))


class PlainAdder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(3, WIDTH)
        self.position = nn.Parameter(0.02 * torch.randn(POSITIONS, WIDTH))
        self.blocks = nn.ModuleList(PlainBlock() for _ in range(4))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, x: Tensor, edit: Edit = lambda site, value: value) -> Tensor:
        x = edit(0, self.embed(x) + self.position)
        for i, block in enumerate(self.blocks):
            x = x + edit(3 * i + 1, block.attention(x))
            x = edit(3 * i + 3, x + edit(3 * i + 2, block.mlp(x)))
        return self.head(edit(13, self.norm(x)))[..., 0]


def plain_copy(model: Transformers) -> PlainAdder:
    """An ordinary network with the weights of a population of one."""
    plain, weights = PlainAdder().to(model.position.dtype), {}
    for name, empty in plain.state_dict().items():
        owner, _, kind = name.rpartition(".")
        layer = model.get_submodule(owner)
        value = getattr(layer, "gain" if "norm" in owner and kind == "weight" else kind)[0]
        if owner.endswith("qkv"):  # (head, kind) -> (kind, head)
            value = value.unflatten(0, (HEADS, 3, -1)).transpose(0, 1)
        weights[name] = value.reshape(empty.shape)
    plain.load_state_dict(weights)
    return plain.eval()


def plain_train(model: PlainAdder, x: Tensor, y: Tensor, epochs: int) -> None:
    optimizer = torch.optim.Adam(model.train().parameters(), 3e-4, fused=True)
    for _ in range(epochs):
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(x), y).backward()
        optimizer.step()
    model.eval()


@torch.inference_mode()
def plain_signature(model: PlainAdder, x: Tensor, every: int = 1) -> Tensor:
    """Logit changes [(example, bit), (site, position, channel)], for every `every`-th column."""
    clean, columns = model(x), []
    keep = (1 - torch.eye(POSITIONS * WIDTH)).view(-1, 1, POSITIONS, WIDTH)[::every]
    for target in range(SITES):
        for mask in keep.split(8):

            def zero(site: int, value: Tensor, mask: Tensor = mask, target: int = target) -> Tensor:
                if site != target:
                    return value
                return (value.unflatten(0, (len(mask), -1)) * mask).flatten(0, 1)

            logits = model(x.repeat(len(mask), 1, 1), zero).unflatten(0, (len(mask), -1))
            columns.append((logits - clean).flatten(1))
    return torch.cat(columns).T


def seconds(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    began = clock()
    work()
    return clock() - began


def report(name: str, plain: float, ours: float, note: str) -> None:
    print(f"{name:10}{plain:9.1f} s{ours:8.1f} s{plain / ours:7.2f}x  {note}", flush=True)


def one_thread(seen: np.ndarray, probes: np.ndarray, quick: bool) -> None:
    """Training alternates between the two sides in ten rounds, so that both meet the same load."""
    torch.set_num_threads(1)
    epochs, every = (10, 20) if quick else (50, 1)
    protocol, clock = load_protocol({"epochs": epochs}), time.process_time
    model, plain = Transformers([0], protocol), PlainAdder()
    sides = (
        lambda: plain_train(plain, *plain_data(seen), epochs),
        lambda: train(model, seen[None], SUMS[seen[None]], [0], 3e-4, protocol),
    )
    rounds = np.array([[seconds(side, clock) for side in sides] for _ in range(11)])[1:]
    scaled = f", scaled up from {10 * epochs} epochs" if quick else ""
    report("training", *(rounds.sum(0) * 50 / epochs), f"CPU time, one thread{scaled}")

    results, plain = [], plain_copy(model)
    ours = seconds(lambda: results.append(signature(model, probes)[0, :, ::every]), clock)
    slow = seconds(
        lambda: results.append(plain_signature(plain, plain_data(probes)[0], every)), clock
    )
    scaled = f", baseline scaled up from every {every}th column" if quick else ""
    error = (results[0] - results[1]).abs().max()
    report("signature", slow * every, ours, f"CPU time, one thread{scaled}; max error {error:.0e}")


def whole_cell(seen: np.ndarray, probes: np.ndarray, quick: bool, cores: int) -> None:
    """The baseline's cost is the same for every epoch, column and network, so it scales exactly.

    Ours does not scale, because of its fixed costs, and is always run in full.
    """
    torch.set_num_threads(cores)
    networks, epochs, every = (1, 100, 10) if quick else (14, 500, 1)
    plain_train(PlainAdder(), *plain_data(seen), 2)
    slow = 0.0
    for _ in range(networks):
        model = PlainAdder()
        slow += seconds(lambda m=model: plain_train(m, *plain_data(seen), epochs)) * 500 / epochs
        slow += seconds(lambda m=model: plain_signature(m, plain_data(probes)[0], every)) * every
    with tempfile.TemporaryDirectory() as out:
        ours = seconds(lambda: run_convergence(out, seeds=1, partitions=1, primary_only=True))
    scaled = ", baseline scaled up from a part of one network" if quick else ""
    report("cell", slow * 14 / networks, ours, f"wall time, {cores} threads{scaled}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true", help="time a sample and scale it up")
    parser.add_argument("--no-cell", action="store_true", help="only the one-thread ratios")
    options, cores = parser.parse_args(), torch.get_num_threads()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The baseline runs on the CPU, so the cell must too.
    split = load_protocol().partitions[0]
    seen, probes = np.array(split["train_a"]), np.array(split["test"])
    torch.manual_seed(0)
    print(f"{'':10}{'baseline':>11}{'scit':>10}{'ratio':>8}")
    one_thread(seen, probes, options.quick)
    if not options.no_cell:
        whole_cell(seen, probes, options.quick, cores)


if __name__ == "__main__":
    main()
