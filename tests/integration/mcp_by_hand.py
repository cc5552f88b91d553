"""An MCP server over HTTP, in the protocol's 2025 form, for what the SDK's server never does."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

RESULTS = {
    "link": {"content": [{"type": "resource_link", "name": "a", "uri": "file:///a.txt"}]},
    "files.plot": {
        "content": [{"type": "image", "data": "AA==", "mimeType": "image/png"}],
        "structuredContent": {"peak": 7},
    },
}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        method, given = asked["method"], asked.get("params") or {}
        if self.headers["Authorization"] != "Bearer a-token":
            return self.answer(401)
        if self.headers["Mcp-Session-Id"] not in (None, self.server.session):
            return self.answer(404)
        if "id" not in asked:
            return self.answer(202)
        if method == "initialize":
            about = {"serverInfo": {"name": "by-hand", "version": "1"}}
            result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, **about}
        elif method == "tools/list":
            name, more = ("files.plot", {}) if "cursor" in given else ("link", {"nextCursor": ""})
            result = {"tools": [{"name": name, "inputSchema": {"type": "object"}}], **more}
        elif method == "tools/call":
            result = RESULTS[given["name"]]
        else:
            return self.answer(200, id=asked["id"], error={"code": -32601, "message": "Unknown"})
        self.answer(200, id=asked["id"], result=result)

    def do_GET(self):
        self.answer(405)

    do_DELETE = do_GET

    def answer(self, status, **fields):
        self.send_response(status)
        if fields:
            self.send_header("Content-Type", "application/json")
        if "serverInfo" in fields.get("result", ()):
            self.send_header("Mcp-Session-Id", self.server.session)
        self.end_headers()
        self.wfile.write(json.dumps({"jsonrpc": "2.0", **fields}).encode() if fields else b"")

    def log_message(self, *arguments):
        pass


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.session, server.url = "first", f"http://127.0.0.1:{server.server_port}/mcp"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()
