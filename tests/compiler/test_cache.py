"""The disk cache of compiled kernels."""

import errno
import os
import re
import time
from pathlib import Path

import pytest
import torch

import torchswarm as ts
from tests.compiler.subprocesses import run_python, start_python, wait_for_output
from torchswarm.compiler.runtime import cache, compilation_notice
from torchswarm.devices import self_test

PACKAGE_DIRECTORY = Path(ts.__file__).parent
PRINT_SPHERE = "import torch, torchswarm as ts; print(float(ts.functions.sphere(torch.ones(3))))"


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "get_cache_directory", lambda: tmp_path)
    return tmp_path


def test_concurrent_processes_share_cache_that_later_processes_load(tmp_path):
    directory = str(tmp_path / "a cache")
    processes = [start_python(PRINT_SPHERE, TORCHSWARM_CACHE=directory) for _ in range(3)]
    assert [wait_for_output(process)[0] for process in processes] == ["3.0"] * 3
    disable_compiler = "from torchswarm.compiler.backends.llvm import jit; jit._compile_object = None; "
    stdout, _ = run_python(disable_compiler + PRINT_SPHERE, TORCHSWARM_CACHE=directory)
    assert stdout == "3.0"


def flip_bit(content, byte_index):
    result = bytearray(content)
    result[byte_index] ^= 1
    return result


def test_damaged_entry_is_not_loaded(cache_directory):
    assert cache.write_entry("a", b"kernel") == cache.read_entry("a") == b"kernel"
    cache.write_entry("b", b"another kernel")
    path = cache_directory / "a"
    intact = path.read_bytes()
    flipped = [flip_bit(intact, index) for index in range(len(intact))]
    for damaged in (*flipped, intact[:-1], b"", (cache_directory / "b").read_bytes()):
        path.write_bytes(damaged)
        assert cache.read_entry("a") is None
    cache.write_entry("a", b"kernel")
    assert path.read_bytes() == intact


def test_kernel_runs_when_disk_is_full(cache_directory, monkeypatch, caplog):
    def raise_no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_no_space)
    assert ts.fuse(lambda x: x.sinh().sin().sinh().amin(1))(torch.zeros(2, 3)).tolist() == [0, 0]
    assert "No space left" in caplog.text
    assert not list(cache_directory.iterdir())


def test_kernel_runs_when_cache_directory_is_not_writable(tmp_path):
    (tmp_path / "file").touch()  # unlike permissions, a file in the path also blocks root
    stdout, stderr = run_python(PRINT_SPHERE, TORCHSWARM_CACHE=str(tmp_path / "file" / "cache"))
    assert stdout == "3.0"
    assert "TORCHSWARM_CACHE" in stderr


def test_cache_is_private_under_any_umask(tmp_path, monkeypatch):
    directory = tmp_path / "cache"
    monkeypatch.setattr(cache, "get_cache_directory", lambda: directory)
    previous_umask = os.umask(0)
    try:
        cache.write_entry("a", b"code")
    finally:
        os.umask(previous_umask)
    assert [path.stat().st_mode & 0o777 for path in (directory, directory / "a")] == [0o700, 0o600]


def test_cache_that_other_users_can_write_is_not_used(cache_directory, caplog):
    for key in "ab":
        cache.write_entry(key, b"code")
    (cache_directory / "a").chmod(0o664)
    assert [cache.read_entry("a"), cache.read_entry("b")] == [None, b"code"]
    cache_directory.chmod(0o775)
    assert cache.read_entry("b") is None
    assert cache.write_entry("c", b"code") == b"code"
    assert not (cache_directory / "c").exists()
    assert "mode 775" in caplog.text


def test_digest_covers_every_module_that_generates_code():
    generator_import = re.compile(r"^(from|import) (llvmlite|triton|torchswarm\.compiler\.backends)\b", re.M)
    importers = {
        path for path in PACKAGE_DIRECTORY.rglob("*.py") if generator_import.search(path.read_text())
    }
    assert {"compiler", "policies", "swarm"} <= {get_top_package(path) for path in importers}
    assert importers | set((PACKAGE_DIRECTORY / "compiler").rglob("*.py")) <= set(
        cache.find_code_generators()
    )


def test_digest_changes_with_source(tmp_path, monkeypatch):
    source = tmp_path / "generator.py"
    monkeypatch.setattr(cache, "find_code_generators", lambda: [source])
    digests = set()
    for text in ("x = 1", "x = 2"):
        source.write_text(text)
        digests.add(cache.compute_source_digest.__wrapped__())
    assert len(digests) == 2


def get_top_package(path):
    return path.relative_to(PACKAGE_DIRECTORY).parts[0]


def test_gpu_self_test_covers_every_module_that_generates_code():
    assert {get_top_package(path) for path in cache.find_code_generators()} <= set(self_test._KERNEL_PACKAGES)
    assert all((PACKAGE_DIRECTORY / package).is_dir() for package in self_test._KERNEL_PACKAGES)


def test_slow_compilation_is_reported_once(monkeypatch):
    messages = []
    monkeypatch.setattr(compilation_notice.log, "warning", messages.append)
    monkeypatch.setattr(compilation_notice, "_is_notice_logged", False)
    for delay_seconds, expected_count in ((3600, 0), (0, 1), (0, 1)):
        monkeypatch.setattr(compilation_notice, "_NOTICE_DELAY_SECONDS", delay_seconds)
        with compilation_notice.notify_if_slow():
            while len(messages) < expected_count:
                time.sleep(0.001)
        assert len(messages) == expected_count
