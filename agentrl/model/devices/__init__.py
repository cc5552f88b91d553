"""Finding and claiming a device, and moving memory between it and the host."""
