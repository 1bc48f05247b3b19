# @package _global_
# The topology paper's first scenario. The paper does not specify the values marked "our choice".
# Zero initial velocities, and a particle being its own neighbor, are assumptions too.
study: scenario
trials: 50
tasks: [sphere, schwefel_2_21, schwefel_2_22, rastrigin, griewank, schwefel]
methods: [global, local, dynamic, random, ppo]
agents:
  rastrigin: [rastrigin, griewank, schwefel]
  schwefel_2_22: [sphere, schwefel_2_21, schwefel_2_22]
task:
  dim: 50
swarm:
  particles: 20
  iterations: 1000
  constriction: true
  failure_threshold: 1
  dtype: float64 # Schwefel 2.22 starts near 1e78
  draws: coordinate # our choice
  walls: bounce # our choice
  speed_limit: 0.5 # our choice
  record_leaders: true
