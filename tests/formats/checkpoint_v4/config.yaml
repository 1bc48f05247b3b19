name: scenario1
study: scenario
seed: 0
trials: 2
tasks: sphere
methods:
- dynamic
- ppo
task:
  function: null
  policy: null
  bounds: null
  x0: null
  integers: null
  constraints: null
  equalities: null
  data: null
  noisy: false
  dim: 3
  maximize: false
  vectorized: null
  numpy: null
  shift: null
  rotate: null
  instance: 1
  evaluations_per_dim: null
  hidden: 8
  episodes: null
  steps: null
  fresh_episodes: 100
swarm:
  particles: 5
  iterations: 12
  topology: null
  move: null
  dtype: float64
  noisy: false
  equality_tolerance: null
  inertia: null
  cognitive: null
  social: null
  constriction: true
  draws: coordinate
  walls: bounce
  speed_limit: 0.5
  failure_threshold: 1
  target: null
  patience: null
  tolerance: 0.0
  max_evaluations: null
  max_time: null
  record_leaders: true
  algorithm: pso
  popsize: null
  stdev: 0.2
  budget_share: 1.0
define:
  tasks: {}
  methods: {}
agents:
  rastrigin:
  - rastrigin
  - griewank
  - schwefel
  schwefel_2_22:
  - sphere
  - schwefel_2_21
  - schwefel_2_22
ppo:
  updates: 2
  epochs: 3
  minibatches: 8
  hidden: 4
  learning_rate: 0.003
  discount: 1.0
  gae_lambda: 0.95
  clip: 0.2
  entropy: 0.01
  value_weight: 0.5
  max_gradient_norm: 0.5
  swarms: 4
  zooms:
  - 1.0
  - 0.02
  every: 4
controller:
  updates: 1600
  epochs: 3
  minibatches: 4
  hidden: 64
  learning_rate: 0.002
  discount: 1.0
  gae_lambda: 0.9
  clip: 0.2
  entropy: 0.02
  value_weight: 0.5
  max_gradient_norm: 0.5
  lessons: 24
  swarms: 12
  haste: 0.25
device: auto
threads: null
actors: null
batch: null
checkpoint_seconds: 30.0
wandb:
  mode: disabled
  project: null
  entity: null
  group: null
resume: null
overwrite: false
accept_changes: false
