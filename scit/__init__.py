"""How a latent reasoner uses its latents. Names load on first use, so importing is instant."""

__version__ = "0.3.0"

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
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
    "Thresholds": "study.gate",
    "diagnose": "questions.protocol",
    "Experiment": "battery",
    "Chart": "battery",
    "usage": "questions.ablations",
    "routes": "questions.route_design",
    "trace": "questions.tracing",
    "explain": "questions.explaining",
    "transcripts": "study.transcripts",
    "close_up": "questions.closeups",
    "record": "engine",
    "Case": "engine",
    "compare": "collect",
    "train": "training.loop",
    "wrap": "checkpoints.wrapping",
    "read_pairs": "pair_files",
    "save_result": "results",
    "read_result": "results",
}
__all__ = sorted(_HOMES)


def _import(name: str) -> Any:
    """Import a module. Every package that is loaded by then finds its own modules on demand."""
    module = import_module(name)
    for package in list(globals().values()):
        if isinstance(package, ModuleType) and hasattr(package, "__path__"):
            vars(package).setdefault("__getattr__", partial(_submodule, package.__name__))
    return module


def _submodule(package: str, name: str) -> Any:
    if not (name.isidentifier() and find_spec(f"{package}.{name}")):
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return _import(f"{package}.{name}")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(_import(f"scit.{_HOMES[name]}"), name)
    return _submodule(__name__, name)


def __dir__() -> list[str]:
    return __all__
