# @package _global_
# Solved at a mean return of 90 over 100 fresh episodes.
tasks: MountainCarContinuous-v0
task:
  episodes: 32
swarm:
  particles: 64
  iterations: 300
  topology: local
  inertia: 0.6
  cognitive: 1.7
  social: 1.7
  dtype: float32
