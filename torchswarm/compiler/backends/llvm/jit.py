"""Compiles LLVM IR for the host processor and loads the machine code. Object files are cached on disk."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import llvmlite
from llvmlite import binding, ir

from torchswarm.compiler.runtime import cache, compilation_notice, dispatch
from torchswarm.compiler.runtime.garbage_collection import disable_garbage_collection

_compilation_lock = threading.RLock()
_function_addresses: dict[str, list[int]] = {}  # of each loaded kernel, by cache key


class KernelSource(NamedTuple):
    """The functions of one LLVM module.

    Attributes:
        description: Text that includes everything on which the code depends. The cache key derives from it.
        emitters: Each one takes a module and a name, and adds a function with that name to the module.
        unroll_loops: Whether LLVM unrolls short loops.
    """

    description: str
    emitters: Sequence[Callable[[ir.Module, str], None]]
    unroll_loops: bool = False


@functools.cache
def get_target_cpu() -> tuple[str, str]:
    """Returns the name and feature string of the processor to compile for.

    This is the host's, unless `$TORCHSWARM_CPU` names an older one, such as x86-64-v3.
    """
    if name := os.environ.get("TORCHSWARM_CPU"):
        return name, ""
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


def has_avx512() -> bool:
    _, features = get_target_cpu()
    return "+avx512f" in features


def get_register_bytes() -> int:
    """Returns the size of a vector register: that of AVX-512 if the target has it, and otherwise of AVX2."""
    return 64 if has_avx512() else 32


def _create_target_machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    name, features = get_target_cpu()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(name, features, opt=2, codemodel="jitdefault", jit=True)


@functools.cache
def _get_target_machine() -> binding.TargetMachine:
    """Returns the target machine that generates object code. The execution engine owns a separate one."""
    return _create_target_machine()


@functools.cache
def _get_triple_and_data_layout() -> tuple[str, str]:
    """The result is cached because any call into LLVM blocks until the current compilation has finished."""
    machine = _get_target_machine()
    return machine.triple, str(machine.target_data)


@functools.cache
def _get_execution_engine() -> binding.ExecutionEngine:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _create_target_machine())


def _get_function_names(key: str, source: KernelSource) -> list[str]:
    return [f"torchswarm_{key}_{index}" for index in range(len(source.emitters))]


@disable_garbage_collection()
def _emit_module(key: str, source: KernelSource) -> str:
    """Returns the kernel's LLVM IR as text.

    The module's many objects all become garbage at the end. An earlier collection would only promote them,
    which triggers scans of all of torch's objects.
    """
    module = ir.Module("kernel")
    module.triple, module.data_layout = _get_triple_and_data_layout()
    for emit_function, name in zip(source.emitters, _get_function_names(key, source), strict=True):
        emit_function(module, name)
    return str(module)


def _optimize_module(module: binding.ModuleRef, unroll_loops: bool) -> None:
    options = binding.create_pipeline_tuning_options(speed_level=1)
    # The emitted loops already have the intended vector width and interleaving.
    options.loop_vectorization = False
    options.slp_vectorization = False
    options.loop_interleaving = False
    options.loop_unrolling = unroll_loops
    pass_builder = binding.create_pass_builder(_get_target_machine(), options)
    if unroll_loops:
        pass_manager = pass_builder.getModulePassManager()
    else:
        # The IR is already scheduled, so LLVM's default pipeline would take six times as long for no gain.
        pass_manager = binding.create_new_module_pass_manager()
        pass_manager.add_sroa_pass()
        pass_manager.add_instruction_combine_pass()
        pass_manager.add_simplify_cfg_pass()
    pass_manager.run(module, pass_builder)


def _compile_object(llvm_ir: str, unroll_loops: bool) -> bytes:
    module = binding.parse_assembly(llvm_ir)
    _optimize_module(module, unroll_loops)
    return _get_target_machine().emit_object(module)


def _compile_and_cache_objects(sources: Mapping[str, KernelSource]) -> dict[str, bytes]:
    """Returns the object code for each key. LLVM compiles one module while Python emits the next."""
    with compilation_notice.notify_if_slow(), ThreadPoolExecutor(1) as executor:
        futures = {
            key: executor.submit(_compile_object, _emit_module(key, source), source.unroll_loops)
            for key, source in sources.items()
        }
        objects = {}
        for key, future in futures.items():
            objects[key] = future.result()
            cache.write_entry(f"{key}.o", objects[key])
    return objects


def _load_kernels(sources: Mapping[str, KernelSource]) -> None:
    """Adds each key to `_function_addresses`, and compiles the sources that are not in the disk cache."""
    # The process may have lost the permission since the back end was selected.
    if fault := dispatch.find_jit_fault():
        dispatch.reset_backend_choice()
        raise PermissionError(f"a kernel can't be loaded, as {fault}; new searches run in eager torch")

    objects = {key: cache.read_entry(f"{key}.o") for key in sources}
    uncached_sources = {key: source for key, source in sources.items() if objects[key] is None}
    if uncached_sources:
        objects.update(_compile_and_cache_objects(uncached_sources))

    engine = _get_execution_engine()
    for key, source in sources.items():
        engine.add_object_file(binding.ObjectFileRef.from_data(objects[key]))
        engine.finalize_object()
        names = _get_function_names(key, source)
        _function_addresses[key] = [engine.get_function_address(name) for name in names]


def compile_kernels(*sources: KernelSource) -> list[list[int]]:
    """Returns the addresses of each source's functions, after compiling and loading them if necessary."""
    keys = [
        cache.compute_key(f"{llvmlite.__version__} {get_target_cpu()} {source.description}")
        for source in sources
    ]
    with _compilation_lock:
        new_sources = {
            key: source for key, source in zip(keys, sources, strict=True) if key not in _function_addresses
        }
        if new_sources:
            _load_kernels(new_sources)
    return [_function_addresses[key] for key in keys]
