"""AgentRL and TRL on the same work."""
