"""Checks before a run: the dry run, the memory estimate and the doctor."""
