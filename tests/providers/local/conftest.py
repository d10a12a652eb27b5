import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from urllib.parse import urlsplit

import pytest

from tests.providers.local.tiny import write_granite

COMMIT = "1" * 40


@pytest.fixture
def extra(monkeypatch):
    """Skips without the extra, and keeps the model to one thread."""
    for module in ("xllamacpp", "gguf", "huggingface_hub", "onnxruntime", "tokenizers"):
        if find_spec(module) is None:
            pytest.skip(f"needs the 'local' extra ({module} is missing)")
    monkeypatch.setenv("ESPY_LOCAL_THREADS", "1")


@pytest.fixture
def cache(extra, tmp_path, monkeypatch):
    """The folder of converted models, in empty caches."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "cache" / "espy" / "models"


@pytest.fixture
def folder(cache, tmp_path):
    """A folder with a tiny Granite model of random weights."""
    return write_granite(tmp_path / "my modèl")


class Hub(BaseHTTPRequestHandler):
    """As much of the hub as one repository, acme/tiny, needs."""

    def do_GET(self):
        path, files = urlsplit(self.path).path, self.server.files
        self.server.requests.append(path)
        name = path.removeprefix("/acme/tiny/resolve/main/")
        if path == "/api/models/acme/tiny/tree/main":
            rows = [{"type": "file", "path": f, "size": len(files[f]), "oid": COMMIT} for f in files]
            status, body = 200, json.dumps(rows).encode()
        else:
            status, body = (200, files[name]) if name in files else (404, b"")
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{abs(hash(name)):040x}"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(extra, monkeypatch):
    """A hub on loopback for new processes. It serves `.files` and records `.requests`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.requests = {}, []
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield server
        server.shutdown()
        thread.join()
