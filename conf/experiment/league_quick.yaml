# @package _global_
# The league's cheapest combinations of dimension and budget, with three trials.
defaults:
  - league
  - _self_

trials: 3
tasks: [bbob, bbob_20, cec2017]
task:
  dim: [2, 5]
  evaluations_per_dim: [100, 1000]
define:
  tasks:
    bbob_20: {function: bbob, dim: 20, evaluations_per_dim: 100}
    cec2017: {evaluations_per_dim: 100}
