"""Starting a real OpenEnv server, in OpenEnv's own Python."""

import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

BIN = Path(__file__).parents[2] / ".venv-openenv/bin"


@contextmanager
def serving(app, folder):
    """Yields the URL. The socket listens from the start, so a client just waits for the server."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [BIN / "python", "-m", "uvicorn", app, "--fd", str(listener.fileno())]
        server = subprocess.Popen(
            [*command, "--log-level", "critical"], cwd=folder, pass_fds=[listener.fileno()]
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        yield url
    finally:
        server.kill()
        server.wait()
