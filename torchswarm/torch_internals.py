"""The only module that uses torch's private interfaces, which any release of torch may remove.

Importing this module never fails. If torch lacks one of `COMPILER_INTERFACES`, `find_compatibility_fault`
names it, and everything runs in eager torch. The functions that eager code calls too have conservative
defaults.
"""

from __future__ import annotations

import functools
import itertools
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch._ops import OpOverload

type Operator = OpOverload  # one overload of an operator, such as `torch.ops.aten.add.Tensor`

# The modules of torch that forward a user's call to a `TorchFunctionMode`.
FORWARDING_MODULES = frozenset({"torch._tensor", "torch.overrides"})
# The modules of torch that compute derivatives.
AUTOGRAD_MODULES = frozenset(
    {
        "torch.autograd",
        "torch.autograd.functional",
        "torch.autograd.forward_ad",
        "torch._functorch.eager_transforms",
    }
)

# Whether each interface that the compiler needs exists, by "module:attribute". `_import_interface` fills it.
COMPILER_INTERFACES: dict[str, bool] = {}


def _import_interface(path: str, default: object = None) -> Any:
    """Returns the object at `path`, or `default` if this version of torch lacks the object."""
    try:
        interface = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        COMPILER_INTERFACES[path] = False
        return default
    COMPILER_INTERFACES[path] = True
    return interface


def find_compatibility_fault() -> str | None:
    """Returns the reason why the compiler can't run on this version of torch, or None."""
    missing = [path.replace(":", ".") for path, exists in COMPILER_INTERFACES.items() if not exists]
    if not missing:
        return None
    return f"torch {torch.__version__} lacks the private interface {', '.join(missing)}"


# Context managers.
disable_torch_function = _import_interface("torch._C:DisableTorchFunction")
disable_torch_dispatch = _import_interface("torch._C:_DisableTorchDispatch")
dispatch_below_autograd = _import_interface("torch._C:_AutoDispatchBelowAutograd")

# As the `__torch_function__` of a tensor subclass, this passes every call on to the dispatcher.
DISABLED_TORCH_FUNCTION = _import_interface("torch._C:_disabled_torch_function_impl")
# The shared library through which torch's OpenMP runtime is loaded.
EXTENSION_PATH = _import_interface("torch._C:__file__")
# The dicts of the hooks that run for every `nn.Module`.
GLOBAL_MODULE_HOOKS = (
    _import_interface("torch.nn.modules.module:_global_forward_hooks"),
    _import_interface("torch.nn.modules.module:_global_forward_pre_hooks"),
)

# Creates an instance of a tensor subclass that has a layout and a dtype, but no memory.
make_wrapper_tensor = _import_interface("torch:Tensor._make_wrapper_subclass")
# Returns whether a tensor has memory, which one under `torch.vmap` does not.
has_storage = _import_interface("torch._C:_has_storage", default=lambda tensor: False)

_TorchDispatchMode = _import_interface("torch.utils._python_dispatch:TorchDispatchMode", default=object)
_DECOMPOSITIONS = _import_interface("torch._decomp:decomposition_table")
_COMPOSITE_KEY = _import_interface("torch._C:DispatchKey.CompositeImplicitAutograd")
_has_kernel = _import_interface("torch._C:_dispatch_has_kernel_for_dispatch_key")

# The functions below read these attributes from other instances of the same classes.
_import_interface("torch:UntypedStorage._cdata")
_import_interface("torch:ops.aten.add.Tensor._schema")
_import_interface("torch:ops.aten.add.Tensor._op_dk")

# Returns False only if autocast is off for every device type. It is faster than the public, per-device test.
may_autocast_be_enabled = getattr(torch._C, "_is_any_autocast_enabled", lambda: True)

_fallback_versions = itertools.count()


class DispatchMode(_TorchDispatchMode):  # type: ignore[misc, valid-type]
    """A context manager whose `__torch_dispatch__` receives every operator that is called inside it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise torch imports its compiler, which takes seconds


def get_storage_id(tensor: Tensor) -> int:
    """Returns a number that identifies the storage of `tensor`, which its views share."""
    return tensor.untyped_storage()._cdata


def is_mutating(operator: Operator) -> bool:
    """Returns whether `operator` writes to one of its arguments."""
    return operator._schema.is_mutable


def find_composite_kernel(operator: Operator) -> Callable[..., Any] | None:
    """Returns the C++ implementation of `operator` in terms of other operators, if there is one."""
    # `operator.has_kernel_for_dispatch_key` also counts Python kernels, on which `_op_dk` segfaults.
    if not _has_kernel(operator.name(), _COMPOSITE_KEY):
        return None
    return functools.partial(operator._op_dk, _COMPOSITE_KEY)


def find_decomposition(operator: Operator) -> Callable[..., Any] | None:
    """Returns the Python implementation of `operator` in terms of other operators, if there is one."""
    return _DECOMPOSITIONS.get(operator) or getattr(operator, "impl_aten", None)


def get_tensor_version(tensor: Tensor) -> int:
    """Returns a number that changes whenever `tensor` is written in place.

    If torch has no version counter, the number changes at every call.
    """
    try:
        return tensor._version
    except AttributeError:
        return next(_fallback_versions)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Returns whether `module` has forward hooks or pre-hooks of its own, or True if that is unknown."""
    try:
        return bool(module._forward_hooks or module._forward_pre_hooks)
    except AttributeError:
        return True
