# @package _global_
# Runs jobs in parallel on this machine: one job per GPU, or with the cores divided between the jobs.
defaults:
  - override /hydra/launcher: joblib

hydra:
  launcher:
    batch_size: 1 # jobs are long, so batching them saves no time
