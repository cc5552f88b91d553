import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["LANGSMITH_TRACING_V2"] = "false"
if "TESTED_DEVICE" not in os.environ:  # or runs would take a GPU, and compute in bf16
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import gc
import json
import signal
import sys
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import startup.sitecustomize  # before torch

# isort: split
import pytest
from agentrl_recipes.tiny_model import write_tiny_model
from families import write_family
from hypothesis import HealthCheck, settings
from like_one_process import write_models
from ranks import gloo_ranks

os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(Path(startup.sitecustomize.__file__).parent)])
)
os.environ["VERIFIERS_PYTHON"] = str(Path(__file__).parents[1] / ".venv-verifiers/bin/python")
os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # vLLM's default on CUDA, and faster to start
# The checkout goes last, or its agents/ would hide OpenAI's Agents SDK.
sys.path.sort(key=lambda entry: Path(entry).resolve() == Path(__file__).resolve().parents[1])
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, the tests' runs would ignore it too


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch and transformers


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random Qwen3 with a byte-level tokenizer and a chat template."""
    folder = tmp_path_factory.mktemp("tiny") / "model"
    write_tiny_model("wordle", folder)
    return folder


@pytest.fixture(scope="session")
def family_folder(tiny_model, tmp_path_factory):
    """From a model type to a small model of it. Do not change that."""
    return cache(lambda kind: write_family(tmp_path_factory.mktemp(kind), kind, tiny_model))


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("models"), tiny_model)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with gloo_ranks(2, tmp_path_factory.mktemp("two")) as on_all:
        yield on_all


@pytest.fixture
def stock_python(monkeypatch):
    """The Pythons that the test starts collect garbage as a user's do."""
    monkeypatch.delenv("PYTHONPATH")


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("AGENTRL_TEST_DATA"):
        pytest.skip("AGENTRL_TEST_DATA does not name a folder of real data")
    return Path(os.environ["AGENTRL_TEST_DATA"])


@pytest.fixture
def recipe(tiny_model, tmp_path):
    """A run of a second or two, in which even a random model's episodes differ in reward."""
    return {
        "model": {"path": str(tiny_model)},
        "env": {"id": f"{Path(__file__).with_name('plugins.py')}:Vowels"},
        "rollout": {"tasks_per_step": 2, "group_size": 4, "max_turns": 3, "max_turn_tokens": 5},
        "trainer": {"lr": 1e-3},
        "eval": {"tasks": 4},
        "run": {"dir": str(tmp_path / "run"), "steps": 2},
    }


@pytest.fixture
def endpoint():
    """A stand-in server on loopback. Set `.answer(body)` to give text, a body or a status."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append((self.path, self.headers["Authorization"], body))
            answer, status = server.answer(body), 200
            if isinstance(answer, tuple):
                status, answer = answer[0], {"error": {"message": answer[1]}}
            elif isinstance(answer, str):
                answer = {"choices": [{"message": {"content": answer}, "finish_reason": "stop"}]}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After", "0.05")
            self.end_headers()
            self.wfile.write(answer if isinstance(answer, bytes) else json.dumps(answer).encode())

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()
