"""Figures from plain arrays, built as Matplotlib `Figure` objects without pyplot's global state."""
