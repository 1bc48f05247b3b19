"""torchswarm's EvoTorch searcher, and a baseline searcher that measures EvoTorch's own overhead."""

import logging
from functools import partial

import evotorch
import torch
from evotorch.algorithms.searchalgorithm import SearchAlgorithm, SinglePopulationAlgorithmMixin

import torchswarm as ts
from experiments.benchmark.contenders.formulas import RASTRIGIN_BOUND, compute_rastrigin
from experiments.benchmark.contenders.variants import Variants, build_single_variant
from experiments.benchmark.workloads import PSOWorkload

logging.getLogger("evotorch").setLevel(logging.WARNING)  # EvoTorch logs the creation of every Problem


class _EvaluationOnlySearcher(SearchAlgorithm, SinglePopulationAlgorithmMixin):
    """Evaluates the same population at every step."""

    def __init__(self, problem: evotorch.Problem, popsize: int) -> None:
        SearchAlgorithm.__init__(self, problem)
        self._population = problem.generate_batch(popsize)
        SinglePopulationAlgorithmMixin.__init__(self)

    @property
    def population(self) -> evotorch.SolutionBatch:
        return self._population

    def _step(self) -> None:
        self.problem.evaluate(self._population)


def build_pso_variants(workload: PSOWorkload) -> Variants:
    topology = workload.topology or "global"
    searcher = ts.PSO(_build_problem(workload), popsize=workload.particle_count, topology=topology)
    return build_single_variant(lambda: searcher.run(workload.iteration_count))


def build_evaluation_only_variants(workload: PSOWorkload) -> Variants:
    searcher = _EvaluationOnlySearcher(_build_problem(workload), workload.particle_count)
    return build_single_variant(lambda: searcher.run(workload.iteration_count))


def _build_problem(workload: PSOWorkload) -> evotorch.Problem:
    return evotorch.Problem(
        "min",
        partial(compute_rastrigin, torch),
        solution_length=workload.dimension,
        bounds=(-RASTRIGIN_BOUND, RASTRIGIN_BOUND),
        vectorized=True,
        dtype=getattr(torch, workload.dtype),
        device=workload.device,
        seed=0,
    )
