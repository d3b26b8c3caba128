"""Experiments: a YAML file, an entry function, and a folder of results."""
