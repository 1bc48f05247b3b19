"""Trains controllers with proximal policy optimization (PPO).

train_controller   the public function, which trains on a user's problems
trainer            `Trainer`, which every training uses, and its `TrainingConfig`
controller_spec    the actions and features of the controller to train
episode            a batch of swarms as episodes of a decision process
rewards            reward shaping
ppo                the learning algorithm, which is independent of swarms
general            the default controller's actions, and its training or that of one for policies
policy_search      the actions and features of a controller for policy search
paper              the training of the topology paper's agents
problems/          the problems to train on
"""
