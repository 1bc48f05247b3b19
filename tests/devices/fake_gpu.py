"""A fake `cuda:0` in CPU memory, which rejects mixed devices as a real GPU does.

A set holds the storages that count as GPU memory, so a view has the device of its base. `_PlacementMode`
implements device attributes and transfers. `_DeviceCheckMode` sees each operator, including those of the
backward pass, and rejects operands on different devices.
"""

import contextlib
import weakref
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
CPU = torch.device("cpu")

_INDEXING_OPERATORS = ("index", "index_put", "index_put_", "_index_put_impl_")  # CPU indices are allowed
_MEMORY_BYTES = 2**36

_gpu_storages = weakref.WeakSet()
_RealGenerator = torch.Generator


def _get_storage(tensor):
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def _get_device(tensor):
    return GPU if _get_storage(tensor) in _gpu_storages else CPU


def _find_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _assign_device(result, device, sources):
    """Returns `result` on `device`. It is copied if it shares a storage with one of the `sources`."""
    if not isinstance(result, Tensor) or _get_device(result).type == device.type:
        return result
    if any(_get_storage(result) is _get_storage(source) for source in sources):
        result = result.clone()
    if device.type == "cuda":
        _gpu_storages.add(_get_storage(result))
    else:
        _gpu_storages.discard(_get_storage(result))
    return result


def _find_operands_that_need_the_gpu(operator_name, args, kwargs):
    """A CPU scalar is a valid operand, unless it is written to, indexed, stacked or concatenated."""
    is_indexing = operator_name in _INDEXING_OPERATORS
    if is_indexing:
        operands = _find_tensors((args[0], args[2:]))
    else:
        operands = _find_tensors((args, kwargs))
    if operator_name not in ("stack", "cat"):
        operands = [operand for operand in operands if operand.ndim > 0]

    operands += _find_tensors(kwargs.get("out"))
    is_in_place = operator_name.endswith("_") and isinstance(args[0], Tensor)
    if is_indexing or is_in_place:
        operands.append(args[0])
    return operands


class _DeviceCheckMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        """Otherwise torch imports Dynamo, and disables it around each operator."""
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        with torch._C.DisableTorchFunction():
            if name == "copy_" or GPU not in map(_get_device, _find_tensors((args, kwargs))):
                return func(*args, **kwargs)
            if CPU in map(_get_device, _find_operands_that_need_the_gpu(name, args, kwargs)):
                raise RuntimeError(f"Expected all tensors to be on the same device in {name}: cuda:0 and cpu")
            result = func(*args, **kwargs)
            _gpu_storages.update(map(_get_storage, _find_tensors(result)))
            return result


class _PlacementMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        input_device = CPU
        if args and isinstance(args[0], Tensor):
            input_device = _get_device(args[0])

        if name == "__get__":
            return _get_attribute(func, input_device, args)
        if name in ("numpy", "__array__") and input_device == GPU and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in ("to", "cpu", "cuda", "type_as"):
            default_device = {"cpu": CPU, "cuda": GPU}.get(name, input_device)
            return _transfer_tensor(default_device, *args, **kwargs)

        output_device = None
        if kwargs.get("device") is not None:
            output_device = torch.device(kwargs["device"])
            kwargs["device"] = CPU
        elif name in ("new_tensor", "tensor", "as_tensor") and _find_tensors(args):
            output_device = input_device
        _validate_generator(kwargs.get("generator"), output_device or input_device)
        result = func(*args, **kwargs)
        if output_device is None:
            return result
        return _assign_device(result, output_device, _find_tensors(args))


def _get_attribute(getter, device, args):
    fake_attributes = {"device": device, "is_cuda": device == GPU, "is_cpu": device == CPU}
    name = getattr(getter.__self__, "__name__", "")
    if name in fake_attributes:
        return fake_attributes[name]
    return getter(*args)


def _transfer_tensor(default_device, tensor, *args, copy=False, **kwargs):
    """Implements `Tensor.to` and its variants, whose arguments may be tensors, devices and dtypes."""
    target_device = default_device
    target_dtype = tensor.dtype
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            target_device = _get_device(value)
            target_dtype = value.dtype
        elif isinstance(value, str | torch.device):
            target_device = torch.device(value)
        elif isinstance(value, torch.dtype):
            target_dtype = value
    return _assign_device(tensor.to(target_dtype, copy=copy), target_device, [tensor])


def _validate_generator(generator, device):
    if generator is not None and generator.device.type != device.type:
        raise RuntimeError(f"Expected a generator on {device}, but found {generator.device}")


class _GpuGenerator(_RealGenerator):
    device = GPU


class _GeneratorMetaclass(type):
    def __call__(cls, device="cpu"):
        if torch.device(device).type == "cuda":
            return _GpuGenerator()
        return _RealGenerator()

    def __instancecheck__(cls, value):
        return isinstance(value, _RealGenerator)


@contextlib.contextmanager
def install_fake_gpu(monkeypatch):
    return_values = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": SimpleNamespace(major=9, minor=0, multi_processor_count=100),
        "get_device_capability": (9, 0),
        "get_device_name": "Fake GPU",
        "mem_get_info": (_MEMORY_BYTES, _MEMORY_BYTES),
        "memory_reserved": 0,
        "memory_allocated": 0,
        "is_current_stream_capturing": False,
        "synchronize": None,
        "device": contextlib.nullcontext(),
    }
    for name, value in return_values.items():
        monkeypatch.setattr(torch.cuda, name, lambda *args, value=value: value)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **kwargs: None)  # needs a driver
    monkeypatch.setattr(torch, "Generator", _GeneratorMetaclass("Generator", (), {}))
    with _PlacementMode(), _DeviceCheckMode():
        yield
