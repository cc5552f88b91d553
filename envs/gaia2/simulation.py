"""One ARE scenario, stepped by hand on a clock that only moves when it is told to."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import lru_cache
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

# Read when ARE is imported. Both defaults reach out to the network.
os.environ.setdefault("DEMO_FS_PATH", "")
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"

from are.simulation.apps import sandbox_file_system
from are.simulation.data_handler.importer import JsonScenarioImporter
from are.simulation.environment import Environment, EnvironmentConfig
from are.simulation.scenarios.scenario_imported_from_json.utils import preprocess_scenario
from are.simulation.validation import tool_judge
from are.simulation.validation.configs import GraphPerEventJudgeConfig
from are.simulation.validation.utils import event_utils, llm_utils

from .files import mend_files_app
from .judge import JudgeModel
from .tools import DOWNLOADS

_USER_APP = "AgentUserInterface"

# ARE's shortcut for equal answers drops all punctuation, so that 35 passes for 3.5 and 5 for -5.
tool_judge.normalize_arg = lambda text: " ".join(str(text).casefold().split()).rstrip(".")
# Rendering the judge's fixed prompts again is most of a reset's time.
llm_utils.jinja_format = lru_cache(maxsize=1024)(llm_utils.jinja_format)
mend_files_app()
_is_a_write = event_utils.AgentEventFilter.filter


def _changes_something(event_filter: Any, event: Any) -> bool:
    """ARE fails a right answer after any write, and counts these ways to read a file as writes."""
    if not _is_a_write(event_filter, event):
        return False
    name, mode = event.function_name(), event.get_args().get("mode", "r")
    return not (name in DOWNLOADS or (name == "open" and set(mode) <= set("rbt")))


event_utils.AgentEventFilter.filter = _changes_something


@contextmanager
def episode_folder() -> Iterator[None]:
    """ARE makes its apps' folders in this one, and removes none of them."""
    with TemporaryDirectory(prefix="are_simulation_sandbox_") as folder:
        sandbox_file_system.ARE_SIMULATION_SANDBOX_PATH = folder
        yield


class Simulation:
    def __init__(self, scenario_json: str, judge: JudgeModel) -> None:
        self._judge = judge
        self._scenario, _, _ = JsonScenarioImporter().import_from_json_to_benchmark(scenario_json)
        # Not the scripted judge: with no parameters, that passes any answer.
        preprocess_scenario(self._scenario, GraphPerEventJudgeConfig(engine=judge))
        for app in self._scenario.apps:  # ARE seeds them by hash(), which differs in each process
            app.rng = Random(app.name)
        loaded = {app.name for app in self._scenario.apps}
        if lost := [app.name for app in self._scenario.serialized_apps if app.name not in loaded]:
            raise ValueError(f"ARE could not load the scenario's {', '.join(lost)}")
        if self._scenario.nb_turns != 1 or getattr(self._scenario, "judge", None) is None:
            raise ValueError(
                "a search scenario has one question, and an oracle event that answers it"
            )
        config = EnvironmentConfig(start_time=self._scenario.start_time, duration=None)
        self._world = world = Environment(config)
        world.time_manager.reset(start_time=world.start_time)
        world.time_manager.pause()
        world.register_apps(self._scenario.apps)
        world.schedule(self._scenario.events)
        world.prepare_events_for_start()
        self._user = world.get_app(_USER_APP)
        self._user.wait_for_user_response = False
        self.question = self._wait_for_question()
        # What ARE tells its own agent.
        start = datetime.fromtimestamp(self._scenario.start_time or 0, UTC)
        self.date = f"Today's date in 'YYYY-MM-DD HH' format is {start:%Y-%m-%d %H}"

    def tools(self) -> list[Any]:
        """ARE's tools, less those that talk to the user or wait for them."""
        return [
            tool
            for tool in self._scenario.get_tools()
            if tool.app_name != _USER_APP and not tool.name.endswith("wait_for_notification")
        ]

    def tick(self, seconds: float = 1.0) -> None:
        self._world.time_manager.add_offset(seconds)
        self._world.tick()

    def is_right(self, answer: str) -> bool:
        self.tick()
        self._user.send_message_to_user(content=answer)
        self.tick()
        result = self._scenario.validate(self._world)
        if failure := self._judge.failure or result.exception:  # ARE would call it a wrong answer
            raise RuntimeError(f"The judge gave no verdict: {failure}")
        return bool(result.success)

    def _wait_for_question(self) -> str:
        while (message := self._user.get_last_message()) is None:
            if (due := self._world.get_next_event_time()) is None:
                raise ValueError("the scenario's user never asks a question")
            self.tick(max(0.0, due - self._world.time_manager.time()) + 1)
        return str(message.content)
