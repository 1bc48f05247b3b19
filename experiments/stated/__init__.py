"""Compares solution quality with other libraries on practical problem types: `python -m experiments.stated`.

Each suite is a module that defines `METHODS` (solvers by name), `DEFAULT_TRIAL_COUNT`, and
`generate_tables(methods, trial_count)`.
"""
