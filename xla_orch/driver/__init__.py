"""Internal: the driver's side of a cluster. Its public names are in `xla_orch`."""
