"""Policy search tasks: networks, and their rollouts in simulators and in Gymnasium environments.

task            `PolicyTask`, the objective: the mean return of each policy
networks/       policy networks whose weights are one flat vector
action_spaces   maps a network's outputs to actions
search_box      the default bounds of the weights
episodes        the random numbers and the results of episodes
environments/   rollouts in Gymnasium environments
simulator       `Simulator`, an environment that is defined by a step function in torch
simulators/     the built-in simulators
independence    checks that a simulator's episodes do not affect each other
rollout         runs a simulator's episodes, in a kernel or in eager torch
verification    compares that kernel with eager torch
transition      one step of a batch of episodes
traces          traces the parts of a step around the network's matrix products
kernel          the interface of a compiled episode loop
cpu/, cuda/     that loop for each back end
serialization   the policy file format, and `load_policy`
"""
