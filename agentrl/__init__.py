"""Multi-turn reinforcement learning for language-model agents.

The names below, and those in the `__all__` of `advantages` and `scorers`, are public. All other
modules are private.
"""

from agentrl import advantages, scorers
from agentrl.authoring.check_env.api import check_env
from agentrl.engines.endpoint import Endpoint, EndpointError
from agentrl.env.contract import Env
from agentrl.env.mcp_tools import McpServer
from agentrl.env.registry import register
from agentrl.env.tasks.tables import read_table
from agentrl.env.tools import Toolbox, ToolError, tool
from agentrl.env.workers.worker import WorkerError
from agentrl.env.workers.worker_pool import WorkerPool
from agentrl.episode import Action, Ending, Episode, Message, Observation, ToolCall, Turn
from agentrl.errors import ActionError, InputError, RunError
from agentrl.experiments.turn_table import read_turns
from agentrl.rollout.agent import Agent
from agentrl.rollout.formats.call_format import CallFormat
from agentrl.rollout.formats.call_values import parse_json
from agentrl.rollout.formats.reply_format import Reply, strip_reasoning
from agentrl.rollout.prompts import Prompt
from agentrl.run.api import evaluate, sft, train
from agentrl.run.session import Session
from agentrl.store.episode_files import read_episodes
from agentrl.textfiles import read_text

__all__ = [
    "Action",
    "ActionError",
    "Agent",
    "CallFormat",
    "Ending",
    "Endpoint",
    "EndpointError",
    "Env",
    "Episode",
    "InputError",
    "McpServer",
    "Message",
    "Observation",
    "Prompt",
    "Reply",
    "RunError",
    "Session",
    "ToolCall",
    "ToolError",
    "Toolbox",
    "Turn",
    "WorkerError",
    "WorkerPool",
    "advantages",
    "check_env",
    "evaluate",
    "parse_json",
    "read_episodes",
    "read_table",
    "read_text",
    "read_turns",
    "register",
    "scorers",
    "sft",
    "strip_reasoning",
    "tool",
    "train",
]
