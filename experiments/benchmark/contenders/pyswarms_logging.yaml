# An empty logging configuration. Without one, pyswarms creates report.log in the working directory.
version: 1
incremental: true
