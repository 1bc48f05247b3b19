# @package _global_
# Trains the general controller, and saves it as controller.pt. The training settings are under `controller`.
study: controller
