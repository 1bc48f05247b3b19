# @package _global_
# Submits a Slurm job array. For jobs on the CPU, set hydra.launcher.gpus_per_node=null.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    cpus_per_task: 4
    gpus_per_node: 1
    mem_gb: 16
    max_num_timeout: 10 # a requeued job resumes from its checkpoints
