"""The cache answers at once when the Hub does not."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants
from huggingface_hub.hf_api import api

from hf_dropaut import DropAutError
from hf_dropaut.saved.files import fetch


class Unavailable(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests += 1
        self.send_error(503)


def test_each_file_costs_one_request(tmp_path, monkeypatch):
    commit, cache = "0" * 40, tmp_path / "models--user--run"
    for name, text in {"refs/main": commit, f"snapshots/{commit}/kept": "x", f".no_exist/{commit}/absent": ""}.items():
        (cache / name).parent.mkdir(parents=True)
        (cache / name).write_text(text)
    with HTTPServer(("127.0.0.1", 0), Unavailable) as server:
        server.requests = 0
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(api, "endpoint", url)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        options = {"cache_dir": tmp_path, "token": False, "if_unknown": "never seen"}
        try:
            assert fetch("user/run", "kept", **options).read_text() == "x"
            assert fetch("user/run", "absent", **options) is None
            with pytest.raises(DropAutError, match="never seen"):
                fetch("user/run", "unknown", **options)
        finally:
            server.shutdown()
    assert server.requests == 3
