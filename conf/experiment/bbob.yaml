# @package _global_
# Compares the learned controller with its baselines. A trial's best value is the error from the optimum.
trials: 50
tasks: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24]
methods: [global, local, dynamic, von_neumann, random, constant, timetable, learned, cmaes]
task:
  dim: [10, 30]
swarm:
  particles: 40
  max_evaluations: 20000
  target: 1.0e-8
