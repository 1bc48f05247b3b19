"""Selects a device, and tests a GPU's kernels before their first use.

selection   the rule for `device="auto"`
self_test   tests once that a GPU's kernels agree with eager torch, and caches the result
"""
