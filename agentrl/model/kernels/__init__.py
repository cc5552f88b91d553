"""The operators that each device runs, plain versions of them, and the check that they agree."""
