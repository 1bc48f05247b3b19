# @package _global_
# A linear policy with the default settings. Requires the environments extra.
tasks: LunarLander-v3
task:
  hidden: none
swarm:
  max_steps: 500_000
