"""The recipes that ship with AgentRL, a folder per task."""
