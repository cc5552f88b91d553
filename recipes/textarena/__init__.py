"""TextArena recipes."""
