"""Print how far resident memory rises while a model loads, and the model's size, in MB. Linux only.

python tests/peak_memory.py MODEL [DTYPE [STEPS [BACKBONE]]]
"""

import re
import sys
from pathlib import Path

from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401  (code is not counted)

from scit.checkpoints import load


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def main(name, dtype="float32", steps=None, backbone=None):
    before = resident("VmRSS")
    model = load(name, dtype=dtype, steps=steps and int(steps), backbone=backbone, device="cpu")
    weights = [*model.lm.parameters(), *model.projection.parameters()]
    for weight in weights:  # a weight that is only mapped counts once it is read
        weight.max()
    print(round((resident("VmHWM") - before) / 1e6), round(sum(w.nbytes for w in weights) / 1e6))


if __name__ == "__main__":
    main(*sys.argv[1:])
