"""Caches the programs traced from a function, while the state that the function reads is unchanged."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import MappingProxyType

import torch

from torchswarm.compiler.frontend.autocast import disable_autocast
from torchswarm.compiler.frontend.guard import Guard
from torchswarm.compiler.ir.scalars import TraceError

log = logging.getLogger(__name__)

_MAX_ENTRY_COUNT = 256  # traces of one function, for different sizes; chosen empirically
_MAX_BUILD_ATTEMPTS = 2  # the first call of a function may change its state, by filling a cache
_VERIFICATION_BACKOFF = 8  # compiled code is verified in its calls number 1, 8, 64 and so on

_verification_epoch = 0
# By `TraceCache`: the search that this thread is running with the cache.
_active_searches: ContextVar[Mapping[object, object]] = ContextVar("searches", default=MappingProxyType({}))


def request_verification() -> None:
    """Makes every compiled function due for verification at its next call."""
    global _verification_epoch
    _verification_epoch += 1


@dataclass(slots=True)
class _CallCounter:
    """Counts calls since the function was traced, or since `request_verification` began this `epoch`."""

    epoch: int
    count: int = 0
    next_verified_call: int = 1


class TraceCache[T]:
    """The results of tracing one function, by key, which a `Guard` invalidates.

    Attributes:
        name: The function's name in log messages.
        is_trusted: True for the library's own functions, which its tests verify, so that no run needs to.
        mismatch_count: How often compiled code was found to differ from eager torch.
    """

    def __init__(self, name: str, is_trusted: bool = False) -> None:
        self.name = name
        self.is_trusted = is_trusted
        self.mismatch_count = 0
        self._guard: Guard | None = None
        self._guard_search: object = None  # the search during which the guard was created
        self._entries: dict[Hashable, T] = {}
        self._failure_reasons: dict[Hashable, str] = {}  # never retried, as eager torch is always correct
        self._is_disabled = False
        self._call_counters: dict[Hashable, _CallCounter] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.name, self.is_trusted)  # machine code can't be pickled

    @property
    def is_guard_complete(self) -> bool:
        """Whether the guard covers all the state that the function reads."""
        return self._guard is not None and self._guard.is_complete

    def get_or_build(
        self, root: object, key: Hashable, build: Callable[..., T], *arguments: object
    ) -> T | None:
        """Returns `build(*arguments)`, which is cached under `key` until state reachable from `root` changes.

        Returns None, and logs the reason once, if `build` raises `TraceError`.
        """
        guard = self._guard
        entry = self._entries.get(key)
        if entry is not None and guard is not None and self._is_guard_valid(guard):
            return entry
        attempt = (
            key,
            torch.get_default_dtype(),
            torch.get_default_device(),
        )  # a default may cause a failure
        if self._is_disabled or attempt in self._failure_reasons:
            return None
        try:
            return self._build_entry(root, key, functools.partial(build, *arguments))
        except TraceError as error:
            reason = str(error)
            if reason not in self._failure_reasons.values():
                log.warning("%s runs in eager torch, as it can't be fused: %s", self.name, reason)
            self._failure_reasons[attempt] = reason
            return None

    def clear(self) -> None:
        """Makes the next `get_or_build` trace again."""
        self._guard = None

    def disable(self, reason: str) -> None:
        """Makes every later `get_or_build` return None, because compiled code gave wrong values."""
        if not self._is_disabled:
            log.warning("%s runs in eager torch, as %s.", self.name, reason)
        self._is_disabled = True
        self.mismatch_count += 1
        self.clear()

    def is_verification_due(self, key: Hashable) -> bool:
        """Counts a call of the entry for `key`, and returns whether that call must be verified."""
        if self.is_trusted:
            return False
        counter = self._call_counters.get(key)
        if counter is None or counter.epoch != _verification_epoch:
            counter = self._call_counters[key] = _CallCounter(_verification_epoch)
        counter.count += 1
        if counter.count < counter.next_verified_call:
            return False
        counter.next_verified_call *= _VERIFICATION_BACKOFF
        return True

    @contextlib.contextmanager
    def enter_search(self, search: object = None) -> Iterator[None]:
        """Marks the block as part of `search`, which is any object that identifies a search.

        A function with an incomplete guard is traced once per search, rather than at every call. By default
        the block belongs to the search of the enclosing block, or to a new search.
        """
        search = search or self._get_active_search() or object()
        token = _active_searches.set({**_active_searches.get(), self: search})
        try:
            yield
        finally:
            _active_searches.reset(token)

    def _get_active_search(self) -> object:
        return _active_searches.get().get(self)

    def _is_guard_valid(self, guard: Guard) -> bool:
        if guard.is_complete:
            return guard.is_valid()
        return self._guard_search is not None and self._get_active_search() is self._guard_search

    @disable_autocast
    def _build_entry(self, root: object, key: Hashable, build: Callable[[], T]) -> T:
        for _ in range(_MAX_BUILD_ATTEMPTS):
            guard = self._guard
            if guard is None or not self._is_guard_valid(guard) or len(self._entries) >= _MAX_ENTRY_COUNT:
                guard = Guard(root, ignored_types=(TraceCache,))
                # `get_or_build` reads the guard first, so no thread pairs the new guard with an old entry.
                self._entries = {}
                self._guard_search = self._get_active_search()
                self._guard = guard
            if guard.uses_external_random:
                raise TraceError("the function draws random numbers outside torch")
            entry = build()
            if guard.is_valid():
                self._entries[key] = entry
                self._call_counters.pop(key, None)
                return entry
        raise TraceError("the function changes state outside itself, such as a counter or a list")
