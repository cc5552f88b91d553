"""The environment contract, the registry and tasks."""
