"""Lets a sweep's other jobs continue when one job's process is killed or crashes.

Hydra instantiates only launchers from its own plugin namespace, so the launchers' dependencies are patched.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from hydra.core.utils import JobReturn, JobStatus

from torchswarm.studies.errors import collapse_whitespace


@contextmanager
def isolate_jobs(launcher_target: str) -> Iterator[None]:
    """Apply the patch for the launcher `launcher_target`, which is `hydra.launcher._target_`."""
    if "hydra_joblib_launcher" in launcher_target:
        from joblib.parallel import BACKENDS

        from torchswarm.studies.jobs.joblib_backend import IsolatedBackend

        with mock.patch.dict(BACKENDS, loky=IsolatedBackend):  # the launcher always selects "loky"
            yield
    elif "hydra_submitit_launcher" in launcher_target:
        with _tolerate_submitit_failures():
            yield
    else:
        yield


def report_terminated_job(error: BaseException) -> JobReturn:
    """Print `error`, and return a substitute for the job's result.

    The status is COMPLETED, as Hydra's sweeper raises on FAILED. `finish_sweep` records the failure.
    """
    summary = str(error).partition("-----")[0]  # Submitit appends the job's whole log after this separator
    print(f"A job's process terminated without a result: {collapse_whitespace(summary)}", file=sys.stderr)
    return JobReturn(status=JobStatus.COMPLETED)


@contextmanager
def _tolerate_submitit_failures() -> Iterator[None]:
    """Patch `submitit.Job.results`: the launcher would stop waiting at the first job that has no result."""
    import submitit
    from submitit.core.utils import UncompletedJobError

    get_results = submitit.Job.results

    def get_results_or_report(job: submitit.Job[Any]) -> list[Any]:
        try:
            return get_results(job)
        except UncompletedJobError as error:
            return [report_terminated_job(error)]

    with mock.patch.object(submitit.Job, "results", get_results_or_report):
        yield
