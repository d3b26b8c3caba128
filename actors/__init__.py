"""Internal: everything that runs inside a Ray actor. Import it as `xla_orch.actors`."""
