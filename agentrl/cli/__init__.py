"""The `agentrl` command."""

import atexit
import errno
import io
import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import NoReturn

import typer

from agentrl.cli import environments, experiments, training
from agentrl.errors import InputError, RunError, shortened
from agentrl.redaction import redacted

_EXIT_SECONDS = 3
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


def main() -> NoReturn:
    status = 1
    try:
        run_command()
    except SystemExit as exit_:
        status = exit_.code if isinstance(exit_.code, int) else int(bool(exit_.code))
        raise
    finally:
        _leave_despite_threads(status)


def run_command() -> NoReturn:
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
    sys.exit(0)


def _leave_despite_threads(status: int) -> None:
    """Python would wait for any thread or process that a plugin has left running."""

    def leave() -> None:
        if any(not each.daemon and each.is_alive() for each in others):
            atexit._run_exitfuncs()
            with suppress(OSError):
                sys.stdout.flush()
            os._exit(status)

    for child in multiprocessing.active_children():  # such as a grader that timed out
        child.kill()
    others = [each for each in threading.enumerate() if each is not threading.current_thread()]
    timer = threading.Timer(_EXIT_SECONDS, leave)
    timer.daemon = True
    timer.start()


def _fail(message: str, status: int) -> NoReturn:
    print(f"Error: {shortened(redacted(message))}", file=sys.stderr)
    sys.exit(status)
