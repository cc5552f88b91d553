"""Environments of the `verifiers` package. They run in a Python that has no AgentRL."""
