"""Records the operators that a torch function applies to records of tensors.

The tracer is a dispatch mode, so torch itself parses arguments, resolves views and decomposes composite
operators. An operator that does not depend on the inputs is executed at once, and its result is a constant.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import eq
from typing import Any

import torch
from torch import Tensor

from torchswarm import torch_internals
from torchswarm.compiler.frontend.decompositions import DECOMPOSITIONS, INEXACT_DECOMPOSITIONS
from torchswarm.compiler.frontend.interception import CallInterceptor
from torchswarm.compiler.frontend.operations import INDEXING_OPERATIONS, OPERATIONS, STRICT_OPERATIONS
from torchswarm.compiler.frontend.symbols import Symbol, TracedStorage, active_tracer
from torchswarm.compiler.ir import arrays, indexing, records
from torchswarm.compiler.ir.arrays import Array
from torchswarm.compiler.ir.indexing import Layout
from torchswarm.compiler.ir.scalars import TraceError
from torchswarm.torch_internals import Operator, get_storage_id

# Primes, so that no product of other extents equals a batch size.
PLACEHOLDER_BATCH_SIZES = (263, 269, 271)
_MAX_OPERATION_COUNT = 20_000  # bounds the time of a trace; chosen empirically
_MAX_DECOMPOSITION_RECURSION = 2  # an operator that recurs more often is taken to decompose into itself
_MATRIX_PRODUCTS = frozenset({"matmul", "mm", "bmm", "mv", "dot", "linear"})  # BLAS contracts these too
_VALUE_READERS = frozenset({"item", "_local_scalar_dense", "is_nonzero", "equal"})  # return Python values


def trace_function(function: Callable[..., object], *inputs: object, batch_size: int | None = None) -> Any:
    """Traces `function` on records of `Array`s, and returns its result with an `Array` for each tensor.

    With `batch_size`, axes of that length run over independent points, and an index that is out of range
    gives NaN. Raises `TraceError` if `function` can't be traced.
    """
    if fault := torch_internals.find_compatibility_fault():
        raise TraceError(fault)
    tracer = _DispatchTracer(batch_size)
    token = active_tracer.set(tracer)
    try:
        # Below autograd, operators such as matmul arrive without being decomposed.
        with torch.inference_mode(False), torch_internals.dispatch_below_autograd(), tracer:
            symbols = records.map_leaves(Symbol.from_array, inputs)
            with tracer.interceptor:
                result = function(*symbols)
        if tracer.failures:  # the function caught the exception
            raise tracer.failures[0]
        return tracer.convert_tensors(result)
    except TraceError:
        raise
    except Exception as error:  # the function may still work on real tensors, so the caller runs it eagerly
        raise TraceError(f"{type(error).__name__}: {error}") from error
    finally:
        active_tracer.reset(token)


def build_for_any_batch_size[T](build: Callable[[int], T], is_equivalent: Callable[[T, T], bool] = eq) -> T:
    """Returns the result on which `build(batch_size)` agrees for two placeholder batch sizes.

    One size may fail or differ by coincidence, if another axis has that length. The third size is then tried.
    """
    results: list[T] = []
    has_failed = False
    for batch_size in PLACEHOLDER_BATCH_SIZES:
        try:
            result = build(batch_size)
        except TraceError:
            if has_failed:
                raise
            has_failed = True
            continue
        if any(is_equivalent(earlier, result) for earlier in results):
            return result
        results.append(result)
    raise TraceError("the function changes from call to call, or with the size of its batch")


def _get_layout(tensor: Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def _find_tensors(values: Iterable[object]) -> list[Tensor]:
    """Returns the tensors among `values`, and those in lists and tuples among `values`."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += [item for item in value if isinstance(item, Tensor)]
    return tensors


def _parse_operator_name(operator: Operator) -> tuple[str, bool]:
    """Returns the name of the operator's out-of-place form, and whether `operator` works in place."""
    name = operator.overloadpacket.__name__
    if torch_internals.is_mutating(operator):
        if name.startswith("__i"):  # such as __ilshift__
            return f"__{name.removeprefix('__i')}", True
        if name.endswith("_"):
            return name.removesuffix("_"), True
    return name, False


class _DispatchTracer(torch_internals.DispatchMode):
    """Converts each operator that reads a traced tensor to an `Array`."""

    def __init__(self, batch_size: int | None) -> None:
        super().__init__()
        self._batch_size = batch_size
        # By storage ID: the real tensors that the function created, and those that now hold traced values.
        self._local_tensors: dict[int, Tensor] = {}
        self._traced_storages: dict[int, TracedStorage] = {}
        # Each entry keeps its tensor alive, so that no other tensor reuses the storage ID.
        self._constants: dict[tuple[int, Layout, torch.dtype], tuple[Tensor, Array]] = {}
        self._decomposition_stack: list[Operator] = []
        self._operation_count = 0
        self.failures: list[Exception] = []
        self.interceptor = CallInterceptor(self._is_traced, self.failures)

    def to_array(self, tensor: Tensor) -> Array:
        """Returns the contents of `tensor` at this point of the trace."""
        with torch_internals.disable_torch_function():
            layout = _get_layout(tensor)
            if (storage := self._find_traced_storage(tensor)) is not None:
                return indexing.view(storage.array, layout)
            key = (get_storage_id(tensor), layout, tensor.dtype)
            if key not in self._constants:
                self._constants[key] = (tensor, self._capture_constant(tensor))
            _, array = self._constants[key]
            return array

    def convert_tensors(self, record: object) -> Any:
        """Returns `record` with an `Array` for each tensor."""
        return records.map_leaves(
            lambda leaf: self.to_array(leaf) if isinstance(leaf, Tensor) else leaf, record
        )

    def __torch_dispatch__(
        self,
        operator: Operator,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        try:
            with torch_internals.disable_torch_function():
                return self._dispatch_operator(operator, args, kwargs or {})
        except Exception as error:
            self.failures.append(error)
            raise

    def _dispatch_operator(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, is_in_place = _parse_operator_name(operator)
        if torch.Tag.nondeterministic_seeded in operator.tags:
            raise TraceError(f"the function draws random numbers with '{name}'")
        target = args[0] if is_in_place else kwargs.get("out")
        if target is not None and not self._is_local(target):
            raise TraceError(f"'{name}' writes to a tensor that outlives the call")
        if not any(map(self._is_traced, _find_tensors([*args, *kwargs.values()]))):
            return self._execute_operator(operator, args, kwargs)

        self._operation_count += 1
        if self._operation_count > _MAX_OPERATION_COUNT:
            raise TraceError(f"the function calls more than {_MAX_OPERATION_COUNT:,} operators")
        kwargs.pop("out", None)
        if target is None:
            return self._record_operator(operator, name, args, kwargs)
        if torch.Tag.inplace_view in operator.tags:
            raise TraceError(f"'{name}' changes a shape in place")
        if name in OPERATIONS or name in DECOMPOSITIONS:
            result = self._record_operator(operator, name, args, kwargs)
        else:
            with self:
                result = getattr(torch.ops.aten, name)(*args, **kwargs)
        self._record_write(target, self.to_array(result))
        return target

    def _find_traced_storage(self, tensor: Tensor) -> TracedStorage | None:
        if isinstance(tensor, Symbol):
            return tensor.traced_storage
        if not self._traced_storages:
            return None
        return self._traced_storages.get(get_storage_id(tensor))

    def _is_traced(self, tensor: Tensor) -> bool:
        return self._find_traced_storage(tensor) is not None

    def _is_local(self, tensor: Tensor) -> bool:
        """Returns whether `tensor` is an input of the traced function, or was created by that function."""
        return self._is_traced(tensor) or get_storage_id(tensor) in self._local_tensors

    def _execute_operator(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Runs an operator whose arguments are all real tensors."""
        if torch_internals.is_mutating(operator):
            self._constants.clear()
        result = operator(*args, **kwargs)
        if "empty" in operator.__name__:  # uninitialized memory would differ from trace to trace
            result.zero_()
        argument_storages = {get_storage_id(tensor) for tensor in _find_tensors(args)}
        is_new_literal = operator is torch.ops.aten.lift_fresh.default  # as in `torch.tensor([1, 2])`
        for tensor in _find_tensors([result]):
            storage_id = get_storage_id(tensor)
            if is_new_literal or storage_id not in argument_storages:
                self._local_tensors.setdefault(storage_id, tensor)
        return result

    def _capture_constant(self, tensor: Tensor) -> Array:
        """Copies a real tensor. A batch axis along which it is constant is stored with length 1."""
        with torch_internals.disable_torch_dispatch():
            data = tensor.detach()
            for axis, extent in enumerate(tensor.shape):
                if extent == self._batch_size and (data == data.narrow(axis, 0, 1)).all():
                    data = data.narrow(axis, 0, 1)  # as for `torch.zeros(len(x))`
            if data.numel() == 1:
                return arrays.full(tuple(tensor.shape), data.item(), tensor.dtype)
            data = data.to("cpu", memory_format=torch.contiguous_format, copy=True)
            constant = Array(tuple(data.shape), data.dtype, data=data)
            return indexing.view(constant, _get_layout(data.expand(tensor.shape)))

    def _record_write(self, target: Tensor, value: Array) -> None:
        storage = self._find_traced_storage(target)
        if storage is None:
            storage_id = get_storage_id(target)
            base = self._local_tensors[storage_id]
            if not base.is_contiguous():
                raise TraceError("the function writes to a tensor that is not contiguous")
            if not base.untyped_storage().resizable():
                raise TraceError("the function writes to a tensor that shares its memory with a NumPy array")
            storage = self._traced_storages[storage_id] = TracedStorage(self._capture_constant(base))
        if value.dtype.is_floating_point and not target.is_floating_point():
            raise TraceError(f"the function writes {value.dtype} values to a {target.dtype} tensor")
        storage.array = indexing.assign_slice(storage.array, _get_layout(target), value)

    def _record_operator(
        self, operator: Operator, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Returns the traced result of the out-of-place operator `name`."""
        if name in _VALUE_READERS:
            raise TraceError("the function reads a tensor's value in Python, as an `if` or `float()` does")
        if name in INEXACT_DECOMPOSITIONS:
            raise TraceError(f"kernels do not support the operation '{name}'")
        if name in DECOMPOSITIONS:
            return self._record_decomposition(operator, name, DECOMPOSITIONS[name], args, kwargs)
        if (lowering := self._find_lowering(name)) is not None:
            try:
                keywords = {key: self.convert_tensors(value) for key, value in kwargs.items()}
                return Symbol.from_array(lowering(*self.convert_tensors(args), **keywords))
            except TypeError as error:
                raise TraceError(f"'{name}' is called with arguments that kernels do not support") from error
        decomposition = torch_internals.find_composite_kernel(operator)
        if decomposition is None:
            if operator.is_view and operator.namespace == "aten":
                return self._record_view(operator, args, kwargs)
            decomposition = torch_internals.find_decomposition(operator)
        return self._record_decomposition(operator, name, decomposition, args, kwargs)

    def _find_lowering(self, name: str) -> Callable[..., Array] | None:
        if name in INDEXING_OPERATIONS:
            return functools.partial(INDEXING_OPERATIONS[name], check_bounds=self._batch_size is not None)
        if name in STRICT_OPERATIONS and not self._allows_contraction():
            return STRICT_OPERATIONS[name]
        return OPERATIONS.get(name)

    def _allows_contraction(self) -> bool:
        """Returns whether the current product may be fused into a sum, which skips the product's rounding."""
        return self.interceptor.is_library_call or any(
            operator.overloadpacket.__name__ in _MATRIX_PRODUCTS for operator in self._decomposition_stack
        )

    def _record_decomposition(
        self,
        operator: Operator,
        name: str,
        decomposition: Callable[..., Any] | None,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        if decomposition is None or self._decomposition_stack.count(operator) > _MAX_DECOMPOSITION_RECURSION:
            raise TraceError(f"kernels do not support the operation '{name}'")
        self._decomposition_stack.append(operator)
        try:
            with self:  # torch suspends a dispatch mode while the mode handles an operator
                return decomposition(*args, **kwargs)
        finally:
            self._decomposition_stack.pop()

    def _record_view(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Applies a view operator to a meta tensor, so that torch computes the resulting layout."""
        source, *other_args = args
        storage = self._find_traced_storage(source)
        assert storage is not None
        meta_base = torch.empty(storage.array.shape, dtype=source.dtype, device="meta")
        result = operator(meta_base.as_strided(*_get_layout(source)), *other_args, **kwargs)
        if any(tensor.dtype != source.dtype for tensor in _find_tensors([result])):
            raise TraceError(f"the function views a {source.dtype} tensor as another dtype")
        return records.map_leaves(lambda tensor: Symbol.from_storage(storage, _get_layout(tensor)), result)
