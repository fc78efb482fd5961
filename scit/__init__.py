"""The Suffix Cache Interchange Test. Public names load on first use, so importing is instant."""

__version__ = "0.1.0"

from importlib import import_module
from typing import Any

_HOMES = {
    "InputError": "basics",
    "Task": "templates",
    "get_task": "tasks",
    "Pair": "sources",
    "make_pairs": "pairs",
    "LatentModel": "models",
    "load": "checkpoints",
    "Patch": "patching",
    "interchange": "engine",
    "decode": "engine",
    "Engine": "engine",
    "Sampling": "scoring",
    "Thresholds": "verdicts",
    "diagnose": "protocol",
    "train": "training",
    "wrap": "wrapping",
    "read_pairs": "pair_files",
    "save_result": "results",
    "read_result": "results",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'scit' has no attribute {name!r}")
    return getattr(import_module(f"scit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
