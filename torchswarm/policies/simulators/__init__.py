"""The built-in simulators, by name. Each reproduces the dynamics and constants of its `gymnasium_id`."""

from torchswarm.policies.simulators.acrobot import ACROBOT
from torchswarm.policies.simulators.cartpole import CARTPOLE
from torchswarm.policies.simulators.mountain_car import MOUNTAIN_CAR
from torchswarm.policies.simulators.pendulum import PENDULUM, SWINGUP

SIMULATORS = {simulator.name: simulator for simulator in (SWINGUP, PENDULUM, CARTPOLE, ACROBOT, MOUNTAIN_CAR)}
