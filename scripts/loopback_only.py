"""Run a command in a network namespace that has only loopback, where the system allows one.

Ray and vLLM open ports on every interface, and Ray reaches out. Tests must let neither happen.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

UNSHARE = ["unshare", "--map-root-user", "--net"]
INSIDE = "--inside"
SIOCSIFFLAGS, UP_AND_RUNNING = 0x8914, 0x41


def main(command: list[str]) -> None:
    if command[0] == INSIDE:
        with socket.socket() as handle:
            fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP_AND_RUNNING))
        command = command[1:]
    elif shutil.which("unshare") and subprocess.run([*UNSHARE, "true"]).returncode == 0:
        command = [*UNSHARE, sys.executable, __file__, INSIDE, *command]
    else:
        print("No network namespace: vLLM's torch store listens on all interfaces.", flush=True)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
