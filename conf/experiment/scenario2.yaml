# @package _global_
# The topology paper's second scenario: half the particles and half the dimensions.
defaults:
  - scenario1
  - _self_

task:
  dim: 25
swarm:
  particles: 10
ppo:
  updates: 32 # our choice: runs are noisier than in scenario1, and cost a third as much
