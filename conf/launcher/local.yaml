# @package _global_
# Runs Submitit on this machine, to test a sweep before submitting the sweep to Slurm.
defaults:
  - override /hydra/launcher: submitit_local

hydra:
  launcher:
    timeout_min: 10080 # all jobs start at once, so the timeout includes the wait for a free core
