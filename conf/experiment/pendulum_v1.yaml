# @package _global_
# Solved at a mean return of -160 over 100 fresh episodes.
tasks: Pendulum-v1
task:
  episodes: 256
swarm:
  particles: 64
  iterations: 600
  topology: von_neumann
  inertia: 0.6
  cognitive: 1.7
  social: 1.7
  dtype: float32
