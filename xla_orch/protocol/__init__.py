"""Internal: what the driver and the workers say to each other. No Ray, no device."""
