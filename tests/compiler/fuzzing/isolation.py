"""Runs fuzz cases in a forked process, which is replaced whenever a case kills or blocks it."""

import multiprocessing
import traceback

from tests.compiler.fuzzing.execution import Outcome

_TIMEOUT_SECONDS = 300


def _run_cases(check, seeds, connection):
    for seed in seeds:
        try:
            outcomes = list(check(seed))
        except Exception:
            outcomes = [Outcome(check.__name__, "crash", traceback.format_exc(limit=-3))]
        connection.send(outcomes)


def run_isolated(check, seeds):
    """Yields (seed, outcome) for each outcome of `check(seed)`, or for its crash."""
    context = multiprocessing.get_context("fork")
    while seeds:
        receiver, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_run_cases, args=(check, seeds, sender), daemon=True)
        worker.start()
        sender.close()
        for seed in seeds:
            seeds = seeds[1:]
            if not receiver.poll(_TIMEOUT_SECONDS):
                worker.kill()
            try:
                outcomes = receiver.recv()
            except EOFError:
                worker.join()
                yield seed, Outcome(check.__name__, "crash", f"worker exited with code {worker.exitcode}")
                break
            yield from ((seed, outcome) for outcome in outcomes)
        worker.join()
        receiver.close()
