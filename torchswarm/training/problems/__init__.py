"""The problems that controllers train on.

    training_problem       a problem with the optimum and the error floor that its rewards need
    user_curriculum        the problems that a user passes to `train_controller`
    general_curriculum     the distribution of problems for the default controller
    policy_curriculum      the distribution of tasks for a controller of policy search
    synthetic_functions    random objectives
    function_variants      those objectives with constraints, discrete variables, open bounds or noise
    synthetic_simulators   random control tasks
    distributions          the random draws that the generators share

A seed determines a generated problem, so reordering a generator's draws changes the training set.
"""
