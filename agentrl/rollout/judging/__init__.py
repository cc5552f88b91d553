"""Models that judge an episode, each of its turns, or a group."""
