"""Entry functions for the experiments under configs/."""
