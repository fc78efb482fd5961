"""The Suffix Cache Interchange Test. Public names load on first use, so importing is instant."""

__version__ = "0.1.0"

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

_HOMES = {
    "InputError": "basics",
    "Task": "templates",
    "get_task": "pairs.tasks",
    "Pair": "pairs.sources",
    "make_pairs": "pairs",
    "LatentModel": "models",
    "Step": "models.steps",
    "load": "checkpoints",
    "Patch": "patching",
    "interchange": "engine",
    "decode": "engine",
    "Engine": "engine",
    "Sampling": "engine.scoring",
    "Thresholds": "rules.gate",
    "diagnose": "battery.protocol",
    "Experiment": "battery",
    "Chart": "battery",
    "usage": "mechanism.ablations",
    "trace": "mechanism.tracing",
    "close_up": "mechanism.closeups",
    "record": "engine",
    "Case": "engine",
    "compare": "comparison",
    "train": "training.loop",
    "wrap": "checkpoints.wrapping",
    "read_pairs": "pair_files",
    "save_result": "results",
    "read_result": "results",
}
__all__ = sorted(_HOMES)


def _submodule(package: str, name: str) -> Any:
    """A package's module, imported when it is first named."""
    if not (name.isidentifier() and find_spec(f"{package}.{name}")):
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    module = import_module(f"{package}.{name}")
    if hasattr(module, "__path__"):
        vars(module).setdefault("__getattr__", partial(_submodule, module.__name__))
    return module


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"scit.{_HOMES[name]}"), name)
    return _submodule(__name__, name)


def __dir__() -> list[str]:
    return __all__
