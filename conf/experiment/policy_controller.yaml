# @package _global_
# Trains the controller for policy searches, and saves the controller as controller.pt.
study: controller
controller:
  problems: policies
  updates: 110
  lessons: 8
  swarms: 48
  hidden: 32
  epochs: 4
  learning_rate: 0.004
  entropy: 0.01
  gae_lambda: 0.95
  haste: 0.1
