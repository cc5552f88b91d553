"""Whether this machine can train: its versions, kernels and collectives, and one whole step."""
