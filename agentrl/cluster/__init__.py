"""Ray: all that runs beyond one process."""
