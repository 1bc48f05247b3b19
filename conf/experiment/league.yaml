# @package _global_
# Compares torchswarm's defaults, at the full budget and at half the budget, with other libraries' optimizers.
# - Each budget is a separate run, because most methods plan for their budget.
# - A peer has its library's defaults, and restarts with a new seed if it stops early. SciPy's differential
#   evolution is vectorized, so its updates are deferred.
# - The published results use minionpy 1.9.1, as 2.1.1 scored lower in all five settings tried.
# - One counter records every evaluation, including finite differences, and truncates a batch at the budget.
#   A trial's result is the best point recorded, and a trial ends early at an error of 1e-8.
# - All trials use instance 1. Methods see the error, and are not told that its minimum is 0.
study: league
trials: 15
tasks: [bbob, cec2017]
methods:
  [torchswarm, torchswarm_half, scipy_de, dual_annealing, arrde, lsrtde, jso, bipop, rcmaes, biteopt]
task:
  dim: [2, 5, 20, 40]
  evaluations_per_dim: [100, 1000, 10000]
define:
  tasks:
    cec2017: {dim: 30}
  methods:
    torchswarm: {}
    torchswarm_half: {budget_share: 0.5}
