"""Plans, runs and resumes jobs, with their signals, resources, logs and W&B runs."""
