"""Run XLA programs on a Ray cluster from one driver."""
