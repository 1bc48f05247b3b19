# @package _global_
# Runs jobs sequentially, each with the whole machine. This is the default launcher of -m.
defaults:
  - override /hydra/launcher: basic
