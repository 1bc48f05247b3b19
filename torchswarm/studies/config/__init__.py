"""An experiment's config: the YAML files, the schema, and the tasks and methods that the config names."""
