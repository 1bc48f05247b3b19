"""Runs an experiment: trains its controllers, and runs the trials of each method on each task.

An `Experiment` is a list of resumable tasks: an `AgentTraining` for each controller, and then a `TrialRunner`
for each pair of a task and a method. A `TrialRunner` splits its trials into `TrialBatch`es:

    SwarmTrials           the runs of one swarm
    CountedSwarmTrials    the same, on a task that sets its own budget
    EvoTorchTrial         one trial of CMA-ES, SNES or PGPE
    PeerTrial             one trial of an optimizer of SciPy, minionpy or fcmaes

The last three evaluate their points through an `EvaluationCounter`, so that their budgets are comparable.
"""
