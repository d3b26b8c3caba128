"""Internal: front ends, which turn a user's function into a program."""
