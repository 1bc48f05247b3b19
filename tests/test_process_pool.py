"""The process pool's handling of signals, dead workers and a dead parent."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures.process import BrokenProcessPool

import psutil
import pytest

from torchswarm import process_pool
from torchswarm.process_pool import ProcessPool

TIMEOUT_SECONDS = 120

# Importing the module alone, by path, saves each process the import of torch.
UNGUARDED_SCRIPT = """
import contextlib, ctypes, sys
from process_pool import ProcessPool

def block_holding_gil(state):
    print("blocked", flush=True)
    ctypes.PyDLL(None).sleep(600)

pool = ProcessPool(contextlib.nullcontext)
pool.start_workers(1)
print(pool.workers[0].startup.result(), flush=True)
pool.workers[0].submit(block_holding_gil).result()
"""


def test_pool_survives_signals_and_dead_workers_and_closes_its_state(tmp_path):
    @contextlib.contextmanager
    def create_state(directory):
        yield 40
        (directory / str(os.getpid())).touch()

    with contextlib.closing(ProcessPool(functools.partial(create_state, tmp_path))) as pool:
        launcher = threading.Thread(target=pool.start_workers, args=(2,))  # exits before the workers do
        launcher.start()
        launcher.join()
        healthy_worker, dying_worker = pool.workers
        process_id = healthy_worker.startup.result(TIMEOUT_SECONDS)
        with pytest.raises(BrokenProcessPool):
            dying_worker.submit(lambda state: os._exit(3)).result(TIMEOUT_SECONDS)
        os.kill(process_id, signal.SIGINT)
        os.kill(process_id, signal.SIGTERM)
        with pytest.raises(ZeroDivisionError):
            healthy_worker.submit(lambda state: state / 0).result(TIMEOUT_SECONDS)
        assert healthy_worker.submit(lambda state, term: state + term, 2).result(TIMEOUT_SECONDS) == 42
    assert [path.name for path in tmp_path.iterdir()] == [str(process_id)]
    assert not psutil.pid_exists(process_id)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux kills a process that holds the GIL")
def test_blocked_worker_dies_with_its_parent(tmp_path):
    (tmp_path / "process_pool.py").symlink_to(process_pool.__file__)
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, tmp_path / "script.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as parent:
        try:
            worker_id = int(parent.stdout.readline())
            assert parent.stdout.readline() == "blocked\n"
        finally:
            parent.kill()
        try:
            parent.communicate(timeout=TIMEOUT_SECONDS)  # the pipe stays open while any descendant lives
        except subprocess.TimeoutExpired:
            os.kill(worker_id, signal.SIGKILL)
            raise
