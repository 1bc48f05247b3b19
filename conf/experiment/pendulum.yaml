# @package _global_
# Okada (2023). The paper does not specify the value marked "our choice".
study: pendulum
trials: 11
tasks: pendulum_swingup
task:
  hidden: [8, 16, 32]
swarm:
  max_evaluations: 5000 # the paper states 50,000, but its sizes multiply to 5,000
  topology: global
  inertia: 0.9
  cognitive: 1.0
  social: 1.0
  draws: particle
  dtype: float32
  walls: clip # our choice
  speed_limit: null
define:
  methods:
    a: {particles: 10}
    b: {particles: 50}
