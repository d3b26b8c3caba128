"""Internal: finding a Ray cluster and reserving devices on it."""
