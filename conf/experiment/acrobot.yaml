# @package _global_
# Solved at a mean return of -100 over 100 fresh episodes.
tasks: Acrobot-v1
task:
  episodes: 32
swarm:
  particles: 64
  iterations: 100
  topology: local
  inertia: 0.6
  cognitive: 1.7
  social: 1.7
  dtype: float32
