# @package _global_
# A front of policies, from hanging still to the fastest swing-up. Objective 0 is the mean uprightness, and
# objective 1 is minus the motor's energy, as a fraction of an episode's at full torque.
trials: 5
define:
  tasks:
    pendulum_energy:
      policy: {_target_: torchswarm.policies.simulators.pendulum.SWINGUP_WITH_ENERGY}
task:
  hidden: 4
swarm:
  max_evaluations: 50000
