"""Internal: reads the files and values that people type."""
