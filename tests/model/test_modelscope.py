"""ModelScope's real client, against a stand-in hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
from support import load_decoder

from agentrl import InputError
from agentrl.config.training import ModelConfig
from agentrl.model.hf.files import open_model


def test_a_model_comes_from_modelscope(tiny_model, tmp_path, monkeypatch):
    files = {file.name: file.read_bytes() for file in tiny_model.iterdir()} | {"other.bin": b"x"}
    listing = [
        {
            "Path": name,
            "Type": "blob",
            "Size": len(data),
            "Sha256": hashlib.sha256(data).hexdigest(),
        }
        for name, data in files.items()
    ]

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            (name,) = parse_qs(urlsplit(self.path).query).get("FilePath", [None])
            body = files.get(name) or json.dumps({"Code": 200, "Data": {"Files": listing}}).encode()
            self.send_response(200 if "/tiny" in self.path else 404)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.05], daemon=True).start()
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path))
        monkeypatch.setenv("HOME", str(tmp_path))
        folder = open_model(ModelConfig(path="someone/tiny", hub="modelscope")).folder
        with pytest.raises(InputError, match="ModelScope did not provide it"):
            open_model(ModelConfig(path="someone/else", hub="modelscope"))
        hub.shutdown()
    assert folder.is_relative_to(tmp_path) and not (folder / "other.bin").exists()
    assert load_decoder(folder).weights().keys() == load_decoder(tiny_model).weights().keys()
