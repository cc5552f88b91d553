import agentrl


class Vowels(agentrl.Env):
    def reset(self, *, seed=None, options=None):
        return "Say vowels.", {}

    def step(self, action):
        vowels = sum(map(action.count, "aeiou"))
        info = {"success": vowels > 0, "state": vowels, "rewards": {"vowels": vowels}}
        return f"Got {vowels}.", vowels + len(action) / 100, False, False, info
