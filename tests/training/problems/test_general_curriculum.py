"""The distribution of problems on which the default controller trains."""

import numpy as np

from torchswarm.training.problems.general_curriculum import draw_function_problem


def test_curriculum_covers_every_problem_category():
    rng = np.random.default_rng(0)
    samples = [draw_function_problem(rng, 2) for _ in range(300)]
    assert any(sample.settings.noisy for sample in samples)
    assert any(sample.settings.use_surrogate for sample in samples)
    assert any(sample.settings.adapts_bounds for sample in samples)
    assert any(sample.settings.avoids_duplicates for sample in samples)
    assert any(sample.problem.linear_equalities is not None for sample in samples)
    assert any(sample.problem.initial_points is not None for sample in samples)
