"""Removes redundant work from Triton's interpreter. This is the tests' only use of its private interfaces."""

import dataclasses
from types import SimpleNamespace

import triton.language as tl
from triton.runtime import interpreter


def apply_patches():
    """Changes no value that a kernel computes."""
    _skip_overflow_conditions()
    _patch_language_once()
    _cache_numpy_dtypes()


def _skip_overflow_conditions():
    """Each int32 sum or product computes an overflow condition, which only Triton's debug mode asserts."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _patch_language_once():
    """Each launch and each call of a device function would scan and patch `triton.language` again."""
    patch_language = interpreter._patch_lang
    patched_module_ids = set()
    permanent_scope = SimpleNamespace(restore=lambda: None)

    def patch_new_module(function):
        module_id = id(function.__globals__)  # modules with kernels are never freed
        if module_id not in patched_module_ids:
            patched_module_ids.add(module_id)
            patch_language(function)
        return permanent_scope

    interpreter._patch_lang = patch_new_module


def _cache_numpy_dtypes():
    """Each conversion of a dtype would build a table of all dtypes."""
    convert_dtype = interpreter._get_np_dtype
    common_dtypes = (tl.int1, tl.int32, tl.int64, tl.uint32, tl.float32, tl.float64)
    numpy_dtypes = {dtype.name: convert_dtype(dtype) for dtype in common_dtypes}

    def get_numpy_dtype(dtype):
        name = dtype.scalar.name
        return numpy_dtypes[name] if name in numpy_dtypes else convert_dtype(dtype)

    interpreter._get_np_dtype = get_numpy_dtype
