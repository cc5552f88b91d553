"""The agents that ship with AgentRL."""
