# @package _global_
# A linear policy with the default settings. Requires the environments extra.
tasks: Hopper-v5
task:
  hidden: none
swarm:
  max_steps: 500_000
