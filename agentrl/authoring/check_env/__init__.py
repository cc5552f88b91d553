"""`agentrl check-env`: playing an environment without a model, to find its faults."""
