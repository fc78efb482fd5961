"""A device that computes on the CPU, and refuses what a real accelerator would.

It refuses mixed devices, as CUDA does; float64 and a few operators, as MPS does; and NumPy's view
of its memory, as both do. Importing this module registers it for the rest of the process.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

aten = torch.ops.aten


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


_setup_privateuseone_for_python_backend("pretend", Backend())
torch.__future__.set_swap_module_params_on_conversion(True)
DEVICE, CPU = torch.device("pretend", 0), torch.device("cpu")
MISSING = {aten._linalg_svd, aten._linalg_eigh, aten.linalg_lstsq}
CROSSING = {aten.copy_, aten._to_copy}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Generator(torch._C.Generator):
    """A CPU generator that remembers whether it was asked for on the pretend device."""

    pretending = {}

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        if torch.device(device).type == "pretend":
            cls.pretending[generator._cdata] = generator
        return generator


torch.Generator = Generator


class Pretend(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        if held.dtype == torch.float64:
            raise TypeError("The pretend device has no float64.")
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        wrapper = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=DEVICE, **layout
        )
        wrapper.held = held
        return wrapper

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self):
        return f"Pretend({self.held})"

    def tolist(self):
        return self.held.tolist()

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            copy = torch.nn.Parameter(copy, self.requires_grad)
        return memo.setdefault(id(self), copy)

    def __reduce_ex__(self, protocol):
        return self.held.__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run(operator, *args, **kwargs or {})


def run(operator, *args, **kwargs):
    family = operator.overloadpacket
    if family in MISSING or operator.namespace == "mkldnn":
        raise NotImplementedError(f"The pretend device lacks {operator}.")
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    checked = [args[0], *args[2:3]] if family in INDEXING else tensors  # indices may be on the CPU
    strays = [one for one in checked if not isinstance(one, Pretend) and one.ndim]
    foreign = kwargs.get("generator") and kwargs["generator"]._cdata not in Generator.pretending
    if foreign or (strays and family not in CROSSING):
        raise RuntimeError(f"{operator} got tensors on both the CPU and the pretend device.")
    leaves = torch.device(kwargs.get("device") or DEVICE) == CPU
    owners = {id(one.held) if isinstance(one, Pretend) else id(one): one for one in tensors}
    args, kwargs = tree_map(lambda x: x.held if isinstance(x, Pretend) else x, (args, kwargs))
    result = operator(*args, **kwargs | ({"device": CPU} if kwargs.get("device") else {}))

    def wrap(value):
        if not isinstance(value, torch.Tensor) or leaves:
            return value
        changed = operator._schema.is_mutable and id(value) in owners
        return owners[id(value)] if changed else Pretend(value)

    return tree_map(wrap, result)


def copy_from(source, target, non_blocking=False):
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


def kernel(operator):
    return lambda *args, **kwargs: run(operator, *args, **kwargs)


library = torch.library.Library("aten", "IMPL")
library.impl("_copy_from", copy_from, "PrivateUse1")
FACTORIES = """empty.memory_format empty_strided arange arange.start arange.start_step eye eye.m
linspace logspace randperm tril_indices triu_indices"""
for name in FACTORIES.split():
    family, _, overload = name.partition(".")
    library.impl(name, kernel(getattr(getattr(aten, family), overload or "default")), "PrivateUse1")
