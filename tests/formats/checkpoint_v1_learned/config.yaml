name: policy
study: compare
seed: 0
trials: 2
tasks:
- sphere
- rastrigin
methods:
- learned
- timetable
task:
  function: null
  policy: null
  bounds: null
  x0: null
  integers: null
  constraints: null
  dim: 3
  maximize: false
  vectorized: null
  numpy: null
  shift: null
  rotate: null
  instance: 1
  hidden: 8
  episodes: null
  steps: null
  fresh_episodes: 100
swarm:
  particles: 6
  iterations: 30
  topology: null
  dtype: float64
  inertia: null
  cognitive: null
  social: null
  constriction: false
  draws: coordinate
  walls: bounce
  speed_limit: 0.5
  failure_threshold: 1
  target: null
  patience: null
  tolerance: 0.0
  max_evaluations: null
  max_time: null
  record_leaders: false
  algorithm: pso
  popsize: null
  stdev: 0.2
define:
  tasks: {}
  methods: {}
agents: {}
ppo:
  updates: 24
  epochs: 3
  minibatches: 8
  hidden: 32
  learning_rate: 0.003
  discount: 1.0
  gae_lambda: 0.95
  clip: 0.2
  entropy: 0.01
  value_weight: 0.5
  max_gradient_norm: 0.5
  swarms: 256
  zooms:
  - 1.0
  - 0.02
  every: 10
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
threads: 1
actors: null
batch: null
checkpoint_seconds: 0.0
wandb:
  mode: disabled
  project: null
  entity: null
  group: null
resume: null
