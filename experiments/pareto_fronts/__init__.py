"""Pareto fronts beside those of pymoo and EvoX."""
