"""The environments that ship with AgentRL."""
