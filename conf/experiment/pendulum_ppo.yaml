# @package _global_
# Compares the default learned controller with fixed topologies and CMA-ES, on the pendulum's policy.
trials: 200
tasks: pendulum_swingup
methods: [ppo, global, local, von_neumann, dynamic, tuned_ring, cmaes]
swarm:
  particles: 50
  max_evaluations: 5000
  dtype: float32
  walls: clip # walls and speed_limit are as in pendulum.yaml, which is best for the fixed topologies
  speed_limit: null
define:
  methods:
    ppo: {topology: learned, particles: "${swarm.particles}"}
    tuned_ring:
      topology: local
      particles: 50
      inertia: 0.6
      cognitive: 1.7
      social: 1.7
