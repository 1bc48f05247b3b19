# @package _global_
# A linear policy with the default settings. Requires the environments extra.
tasks: Swimmer-v5
task:
  hidden: none
swarm:
  max_steps: 250_000
