"""Calling an environment's methods by name, in this process or in a worker.

A worker may run in another Python, so this imports nothing of AgentRL's.
"""

from typing import Any


def invoke(env: Any, method: str, argument: Any) -> Any:
    """Call a method of the Env contract. The result may still have to be awaited."""
    if method == "reset":
        return env.reset(**argument)
    if method == "step":
        return env.step(argument)
    if method == "roles":
        return getattr(env, "turn_roles", ())
    if method == "on_cut":
        return env.on_cut(argument) if hasattr(env, "on_cut") else None
    if method == "snapshot":
        return env.snapshot() if hasattr(env, "snapshot") and hasattr(env, "restore") else None
    if method == "restore":
        return env.restore(argument)
    if method == "np_random":  # Gymnasium's: its state, which an argument replaces
        if argument is not None:
            env.np_random.bit_generator.state = argument
        generator = getattr(env, "_np_random", None)
        return None if generator is None else generator.bit_generator.state
    if method == "demonstrate":
        from numpy.random import default_rng

        return env.demonstrate(argument["skill"], default_rng(argument["seed"]))
    return env.close() if hasattr(env, "close") else None
