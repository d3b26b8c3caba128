"""Internal: the persistent store of compiled programs."""
