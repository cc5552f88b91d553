"""The `agentrl` command."""

import errno
import io
import signal
import sys
from typing import NoReturn

import typer

from agentrl.cli import environments, experiments, training
from agentrl.errors import InputError, RunError
from agentrl.redaction import redacted

_MAKE_ROOM = (
    "Free some space, for instance by deleting all of the run's checkpoints but the last, and the "
    "same command resumes. run.keep_checkpoints and run.keep_episodes bound what a run keeps."
)

app = typer.Typer(
    help="Multi-turn reinforcement learning for language-model agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

app.add_typer(training.app)
app.add_typer(environments.app)
app.add_typer(experiments.app)


def main() -> None:
    # A run catches the first Ctrl-C to save. The second must not wait for the update under way.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):  # whatever the locale, model text is not ASCII
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    try:
        app()
    except InputError as error:
        _fail(str(error), 2)
    except RunError as error:
        _fail(str(error), 1)
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        _fail(f"{error}. {_MAKE_ROOM}" if is_full else str(error), 1)
    except SystemExit as exit_:
        if exit_.code == 130:  # typer's answer to KeyboardInterrupt
            _fail("Interrupted. The same command resumes from the last checkpoint.", 1)
        raise


def _fail(message: str, status: int) -> NoReturn:
    print(f"Error: {redacted(message)}", file=sys.stderr)
    sys.exit(status)
