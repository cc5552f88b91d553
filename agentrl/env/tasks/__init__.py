"""Tasks: reading them from files, holding some out, and choosing which comes next."""
