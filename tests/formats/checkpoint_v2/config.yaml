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
  dim: 3
  maximize: false
  vectorized: true
  numpy: null
  shift: null
  rotate: null
  instance: 1
  hidden: 8
  episodes: null
  steps: null
  fresh_episodes: 100
swarm:
  particles: 5
  iterations: 12
  topology: null
  dtype: float64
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
  updates: 900
  epochs: 3
  minibatches: 4
  hidden: 64
  learning_rate: 0.002
  discount: 1.0
  gae_lambda: 0.9
  clip: 0.2
  entropy: 0.03
  value_weight: 0.5
  max_gradient_norm: 0.5
  lessons: 24
  swarms: 16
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
