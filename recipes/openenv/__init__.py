"""OpenEnv recipes."""
