"""The experiments: configuration, jobs, trials, output directories and reports.

    launch    the command line, on which Hydra composes the config and launches the jobs
    jobs/     plans, runs and resumes jobs, with their signals, logs and W&B runs
    trials/   trains an experiment's controllers, and runs each method on each task
    report/   tables, figures and the HTML report, built from stored results
    store/    the output directories, and the files in them
    config/   the schema, and the tasks and methods that a config names
    records   `Results` and its parts, and their stored form
    errors    the error that the command line prints as one line

Imports go down this list, with the exceptions in `pyproject.toml`.
"""
