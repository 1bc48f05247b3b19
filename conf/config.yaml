# Every key and its default value is defined in torchswarm/studies/config/schema.py.
defaults:
  - schema
  - _self_
  - override hydra/job_logging: none # each job writes its own run.log

hydra:
  job:
    name: torchswarm
  callbacks:
    before_launch: {_target_: torchswarm.studies.launch.BeforeLaunch} # checks the output directory
  output_subdir: null # each job saves its resolved config.yaml
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S-%f}_${oc.select:hydra.runtime.choices.experiment,policy}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S-%f}_sweep
  hydra_logging: # hide other libraries' INFO messages
    root: {level: WARNING}
    loggers:
      hydra: {level: INFO}
      hydra_plugins: {level: INFO}
      evotorch: {level: ERROR} # on import, EvoTorch warns that logging is already configured
  help:
    header: python -m torchswarm.train [+experiment=NAME] [KEY=VALUE ...], or resume=DIRECTORY
