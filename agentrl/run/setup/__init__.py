"""From a recipe to what a run needs besides its model: environments, players, tasks, hashes."""
