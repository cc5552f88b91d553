"""The guards, tried on files, variables and servers that these tests set up, with bounded loads."""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from agentrl_envs.math.with_python import MathWithPython
from agentrl_envs.sandbox import SandboxError, SandboxOptions, bubblewrap, python_tool, shell_tool
from support import NEEDS_A_SANDBOX, command

from agentrl import Action, InputError, Toolbox, ToolCall

pytestmark = NEEDS_A_SANDBOX


def run(*commands, **options):
    """In one sandbox. Text is Python."""

    async def main():
        async with SandboxOptions(**options).make() as sandbox:
            return [
                await sandbox.run(["python3", "-c", each] if isinstance(each, str) else each)
                for each in commands
            ]

    return asyncio.run(main())


def sh(script):
    return ["sh", "-c", script]


def marked(mark):
    return [p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or ())]


def wait_until(condition):
    due = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < due
        time.sleep(0.02)


def sleeper(mark):
    """It has a session of its own, and makes the file `up`."""
    return f"mkfifo up; setsid sh -c 'echo > up; sleep 60; :' {mark} & cat up"


@pytest.fixture
def readable_folder():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        yield Path(folder)


def test_files_last_for_an_episode_and_no_longer():
    _, read, failed, absent, null = run(
        sh("echo kept > a; echo too > /tmp/b"),
        sh("cat a /tmp/b"),
        sh("echo why >&2; exit 3"),
        ["no-such-program"],
        sh("echo \0"),
    )
    assert (read.stdout, read.ok) == ("kept\ntoo\n", True)
    assert (failed.status, failed.stderr, failed.ok) == (3, "why\n", False)
    assert absent.status == null.status == 127 and "no-such-program" in absent.stderr
    assert run(sh("find /work /tmp /dev/shm -mindepth 1"))[0].stdout == ""


def test_it_has_none_of_our_files_variables_or_servers(readable_folder, monkeypatch):
    monkeypatch.setenv("PLANTED", "planted-value")
    (planted := readable_folder / "file").write_text("planted-value")
    name = f"\0{uuid.uuid4()}"
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.create_server(name, family=socket.AF_UNIX),
        planted.open() as held,
    ):
        os.set_inheritable(held.fileno(), True)
        file, variables, descriptors, writable, *connections = run(
            ["cat", str(planted)],
            sh("env; cat /proc/*/environ"),
            ["ls", "/proc/self/fd"],
            sh("for d in / /usr/bin /usr/lib /etc /dev /work; do test -w $d && echo $d; done"),
            f"import socket; socket.create_connection({tcp.getsockname()})",
            f"import socket; socket.socket(socket.AF_UNIX).connect({name!r})",
        )
    assert "No such file" in file.stderr
    assert "HOME=/work" in variables.stdout and "planted-value" not in variables.stdout
    assert descriptors.stdout.split() == ["0", "1", "2", "3"]  # the last is that of `ls`
    assert writable.stdout == "/work\n"
    assert all("ConnectionRefusedError" in each.stderr for each in connections)


def test_a_named_folder_is_read_only_and_may_hold_programs_and_a_socket(readable_folder):
    (program := readable_folder / "bin/greet").parent.mkdir(mode=0o755)
    program.write_text("#!/bin/sh\necho hello")
    program.chmod(0o755)
    door = readable_folder / "door"
    with socket.create_server(str(door), family=socket.AF_UNIX) as server:
        door.chmod(0o777)
        greeted, written, knocked = run(
            ["greet"],
            ["touch", f"{readable_folder}/new"],
            f"import socket; s = socket.socket(socket.AF_UNIX); s.connect('{door}'); s.send(b'hi')",
            folders=[readable_folder],
        )
        assert greeted.stdout == "hello\n" and "Read-only" in written.stderr and knocked.ok
        with server.accept()[0] as connection:
            assert connection.recv(2) == b"hi"


def test_the_caps():
    forks = """
import os, time
for count in range(6):
    try:
        os.fork() or (time.sleep(30), os._exit(0))
    except BlockingIOError:
        break
print(count)"""
    together = "import os, time; os.fork(); x = b'x' * 40 * 2**20; time.sleep(30)"
    forked, alone, shared, said, filled, after = run(
        forks,
        "b'x' * 65 * 2**20",
        together,
        sh("head -c 1025 /dev/zero; sleep 30"),
        sh("for d in /work /tmp /dev/shm; do head -c 1100000 /dev/zero > $d/big; done"),
        sh("head -c 1024 /dev/zero"),
        processes=4,
        memory_mib=64,
        output_kib=1,
        files_mib=1,
        seconds=20,
    )
    assert forked.stdout == "3\n"
    assert "MemoryError" in alone.stderr and shared.limit == "memory"
    assert said.limit == "output" and len(said.stdout) == 1024
    assert filled.stderr.count("No space left") == 3
    assert after.ok and len(after.stdout) == 1024


def test_computing_sleeping_and_stopping_all_use_up_the_time():
    results = run(
        "for _ in range(10**9): pass",
        ["sleep", "30"],
        sh("exec >&- 2>&-; kill -STOP $$"),
        "import ctypes, os; ctypes.CDLL(None).ptrace(0, 0, 0, 0); os.kill(os.getpid(), 10)",
        seconds=0.2,
    )
    assert [(each.limit, each.status) for each in results[:3]] == [("time", 137)] * 3
    assert not results[3].ok


def test_a_command_cannot_break_the_sandbox_or_leave_its_filter():
    *refused, _, after = run(
        "import resource; resource.prlimit(1, resource.RLIMIT_NOFILE, (0, 0))",
        "open('/proc/1/mem', 'rb')",
        "import os; os.memfd_create('uncounted')",
        "import socket; socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)",
        ["unshare", "--user", "true"],
        sh("for signal in INT TERM STOP KILL; do kill -$signal 1; done; chmod 0 /work /tmp"),
        ["echo", "alive"],
    )
    said = ["not permitted", "denied", "not implemented", "not supported", "unshare failed"]
    assert all(words in each.stderr for words, each in zip(said, refused, strict=True))
    assert after.stdout == "alive\n"


def test_nothing_outlives_a_command_a_cancelled_call_or_the_sandbox():
    mark, before = uuid.uuid4().hex, set(psutil.Process().children(recursive=True))

    async def under_way(sandbox):
        call = asyncio.create_task(sandbox.run(sh(f"rm up; {sleeper(mark)}; sleep 60")))
        await asyncio.to_thread(wait_until, lambda: marked(mark))
        return call

    async def main():
        async with SandboxOptions(seconds=60).make() as sandbox:
            assert (await sandbox.run(sh(sleeper(mark)))).ok and not marked(mark)
            (await under_way(sandbox)).cancel()
            text = "é" * 200_000  # more than a pipe holds
            assert (await sandbox.run(["cat"], stdin=text)).stdout == text and not marked(mark)
            assert (await sandbox.run(["true"], stdin=text)).ok
            call = await under_way(sandbox)
        assert not marked(mark) and set(psutil.Process().children(recursive=True)) <= before
        await asyncio.gather(call, return_exceptions=True)
        with pytest.raises(SandboxError, match="closed"):
            await sandbox.run(["true"])
        with pytest.raises(SandboxError, match="closed"):
            call.result()

    asyncio.run(main())


def test_a_sandbox_that_is_killed_is_a_failure_and_no_result():
    async def main():
        async with SandboxOptions().make() as sandbox:
            await sandbox.run(["true"])
            sandbox._started[0].kill()
            with pytest.raises(SandboxError, match="ended during a command: status -9"):
                await sandbox.run(["sleep", "30"])

    asyncio.run(main())


def test_a_killed_run_leaves_nothing(tmp_path):
    mark = uuid.uuid4().hex
    script = f"""
import asyncio
from agentrl_envs.sandbox import SandboxOptions
asyncio.run(SandboxOptions(seconds=60).make().run({sh(sleeper(mark) + "; sleep 60")}))"""
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, env=variables) as owner:
        try:
            wait_until(lambda: marked(mark))
            inside = psutil.Process(owner.pid).children(recursive=True)
        finally:
            owner.kill()

    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(map(is_running, inside)))
    assert len(inside) >= 4 and not list(tmp_path.iterdir())


def test_without_isolation_it_refuses_and_says_what_to_install(readable_folder, monkeypatch):
    bubblewrap._refuse_unless_it_starts.cache_clear()
    path = os.environ["PATH"]
    monkeypatch.setenv("PATH", str(readable_folder))
    with pytest.raises(InputError, match=r"bwrap is not installed.*apt install bubblewrap"):
        MathWithPython()
    (broken := readable_folder / "bwrap").write_text("#!/bin/sh\necho no namespaces >&2; exit 1")
    broken.chmod(0o755)
    monkeypatch.setenv("PATH", f"{readable_folder}:{path}")
    with pytest.raises(InputError, match="none starts: no namespaces"):
        MathWithPython()


def test_a_misspelled_cap_is_refused():
    with pytest.raises(ValueError, match=r"no 'second'\. Choose from: seconds"):
        MathWithPython(sandbox={"second": 1})


def test_math_with_python_lists_the_options_that_it_inherits():
    (listed,) = (each for each in command("envs").split("\n\n") if each.startswith("math-python"))
    assert "  tries: 1" in listed and "  sandbox:" in listed and "calculator" not in listed


def test_what_the_tools_show():
    calls = [
        ("python", {"code": "open('a', 'w').write('shared')"}),
        ("shell", {"command": "cat a; exit 2"}),
        ("python", {"code": "print('x' * 5000 + 'end'); 1 / 0"}),
        ("shell", {"command": "head -c 2000000 /dev/zero"}),
    ]

    async def main():
        async with SandboxOptions().make() as sandbox:
            toolbox = Toolbox([python_tool(sandbox), shell_tool(sandbox)])
            return await toolbox.run(ToolCall("", *call) for call in calls)

    quiet, status, long, stopped = (result.content for result in asyncio.run(main()))
    assert (quiet, status) == ("[no output]", "shared\n[exit status 2]")
    assert "[cut: 2003 characters]" in long and "xend\n" in long and "ZeroDivisionError" in long
    assert stopped.endswith("[stopped at the limit on output]")


def test_math_with_python():
    async def main():
        env = MathWithPython()
        env.reset(options={"task": {"prompt": "What is 2^70?", "answer": str(2**70)}})
        (result,), *_ = await env.step(
            Action("", [ToolCall("", "python", {"code": "print(2**70)"})])
        )
        _, reward, ended, *_ = await env.step(f"\\boxed{{{result.content}}}")
        await env.close()
        assert reward == 1 and ended

    asyncio.run(main())
