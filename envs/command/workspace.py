#!/usr/bin/env -S python3 -I -S
"""The scorer's `workspace [-i] COMMAND...`, which runs a command among the agent's files.

Its input goes there only with -i, so that a loop over hidden cases does not hand them all over.
"""

import json
import socket
import sys

if __name__ == "__main__":
    with_input = sys.argv[1:2] == ["-i"]
    if not (command := sys.argv[1 + with_input :]):
        sys.exit("usage: workspace [-i] COMMAND...")
    stdin = sys.stdin.buffer.read().decode(errors="replace") if with_input else ""
    body = json.dumps({"command": command, "stdin": stdin}).encode()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(__file__.removesuffix("bin/workspace") + "socket")
        connection.sendall(b"POST / HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        result = json.loads(connection.makefile("rb").read().partition(b"\r\n\r\n")[2])
    sys.stdout.write(result["stdout"])
    sys.stderr.write(result["stderr"])
    sys.exit(result["status"] or (137 if result["limit"] else 0))
