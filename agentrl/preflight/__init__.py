"""Checks before a run: the dry run, its memory estimate, the tasks as read, and the doctor."""
