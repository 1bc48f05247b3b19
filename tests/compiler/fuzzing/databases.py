"""Fuzzes single operators and layers on the samples of torch's OpInfo and ModuleInfo databases."""

import itertools
import random

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree

from tests.compiler.fuzzing.execution import Outcome, run_compiled
from tests.compiler.fuzzing.values import DTYPE_WEIGHTS, DTYPES, find_mismatch, insert_special_values
from torchswarm.compiler.ir.scalars import TraceError

_MAX_SAMPLE_COUNT = 200
_MAX_INPUT_SIZE = 5000
_UNSTABLE_ORDER_OPERATORS = ("topk",)  # torch does not define the indices of ties
# These return uninitialized memory, or address a tensor's storage outside its view.
_OPERATORS = [
    info for info in op_db if not any(word in info.name for word in ("empty", "as_strided", "resize"))
]


def _pick_sample(samples, rng):
    samples = list(itertools.islice(samples, _MAX_SAMPLE_COUNT))
    return rng.choice(samples) if samples else None


def check_operator(seed):
    """Consecutive seeds take the database's operators in turn."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    info = _OPERATORS[seed % len(_OPERATORS)]
    supported = info.supported_dtypes("cpu")
    weights = [weight * (dtype in supported) for dtype, weight in zip(DTYPES, DTYPE_WEIGHTS, strict=True)]
    if not any(weights):
        return
    (dtype,) = rng.choices(DTYPES, weights)
    if (sample := _pick_sample(info.sample_inputs("cpu", dtype, set_seed=False), rng)) is None:
        return
    variants = [info.op, info.op]
    if info.method_variant:
        variants.append(info.method_variant)
    if info.inplace_variant and not sample.broadcasts_input:
        variants.append(info.inplace_variant)
    arguments = (sample.input, *sample.args), sample.kwargs
    is_elementwise = isinstance(info, UnaryUfuncInfo | BinaryUfuncInfo)
    yield _compare_call(info.full_name, rng.choice(variants), arguments, rng, is_elementwise)


def check_layer(seed):
    """Consecutive seeds take the database's layers in turn."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    info = module_db[seed % len(module_db)]
    dtype = rng.choice([torch.float32, torch.float64])
    samples = info.module_inputs_func(info, device="cpu", dtype=dtype, requires_grad=False, training=False)
    sample = _pick_sample(samples, rng)
    layer = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
    arguments = sample.forward_input.args, sample.forward_input.kwargs
    yield _compare_call(info.name, layer.to(dtype).eval(), arguments, rng, is_elementwise=False)


def _compare_call(name, function, arguments, rng, is_elementwise):
    """The first tensor among `arguments` is traced, and each other one is either traced or a constant."""
    leaves, structure = pytree.tree_flatten(arguments)
    tensors = {index: x for index, x in enumerate(leaves) if isinstance(x, torch.Tensor)}
    if not tensors or any(x.layout != torch.strided or x.numel() > _MAX_INPUT_SIZE for x in tensors.values()):
        return Outcome(name, "invalid")
    tensors = {
        index: insert_special_values(x.detach().contiguous(), rng, is_elementwise)
        for index, x in tensors.items()
    }
    traced_indices = [index for index in tensors if index == min(tensors) or rng.random() < 0.7]

    def call(*inputs):
        replacements = tensors | dict(zip(traced_indices, inputs, strict=True))
        given = [replacements[index].clone() if index in tensors else x for index, x in enumerate(leaves)]
        args, kwargs = pytree.tree_unflatten(given, structure)
        results = pytree.tree_leaves(function(*args, **kwargs))
        return results[:1] if name in _UNSTABLE_ORDER_OPERATORS else [x for x in results if x is not None]

    inputs = [tensors[index] for index in traced_indices]
    # The kernel runs first, as NaN crashes some of the LAPACK routines that only eager torch calls.
    try:
        results = run_compiled(call, inputs)
    except TraceError:
        return Outcome(name, "fallback")
    try:
        with torch.no_grad():
            expected_results = call(*inputs)
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
        return Outcome(name, "invalid")
    for actual, expected in zip(results, expected_results, strict=True):
        if mismatch := find_mismatch(name, actual, expected, tensors.values(), is_elementwise=is_elementwise):
            others = [x for index, x in enumerate(leaves) if index not in tensors]
            return Outcome(name, "mismatch", f"{mismatch} and {others}")
    return Outcome(name, "match")
