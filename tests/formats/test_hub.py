"""Repositories, served to the Hub's own client by a stand-in on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest

from gputok import Tokenizer
from tests import trained

NAME, COMMIT = "someone/model", "a" * 40
TEMPLATES = {"default": "plain", "brief": "short", "tool_use": "tools"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        name = path.partition("/resolve/")[2].partition("/")[2]
        if "/tree/" in path:
            entries = [{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in files]
            self.answer(200, json.dumps(entries).encode())
        elif self.server.is_gated:
            self.answer(401, error="GatedRepo")
        elif name in files:
            self.answer(200, files[name])
        else:
            self.answer(404, error="EntryNotFound")

    do_HEAD = do_GET

    def answer(self, status, body=b"", error=""):
        self.send_response(status)
        headers = {
            "X-Repo-Commit": COMMIT,
            "ETag": f'"{hashlib.sha1(body).hexdigest()}"',
            "X-Error-Code": error,
        }
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.is_gated = {}, False
        endpoint, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def load(cache, **options):
    return Tokenizer.from_pretrained(NAME, "cpu", cache_dir=cache, token=False, **options)


@pytest.mark.parametrize("subfolder", [None, "inner"])
def test_every_named_template_is_fetched_and_found_again_offline(subfolder, server, tmp_path):
    files = {"tokenizer.json": trained.source("gpt2"), "chat_template.jinja": b"plain"}
    files |= {
        f"additional_chat_templates/{name}.jinja": TEMPLATES[name].encode() for name in ("brief", "tool_use")
    }
    server.files = {f"{subfolder}/{name}" if subfolder else name: data for name, data in files.items()}
    server.files["other/additional_chat_templates/stray.jinja"] = b"stray"
    assert load(tmp_path, subfolder=subfolder).chat_template == TEMPLATES
    server.files = {}
    assert load(tmp_path, subfolder=subfolder, local_files_only=True).chat_template == TEMPLATES


def test_a_model_with_a_version_in_its_name(server, tmp_path):
    server.files = {"tokenizer.model.v3": trained.source("spm bpe")}
    assert load(tmp_path).encode("the end") == trained.load("spm bpe").encode("the end", add_bos=True)


def test_a_gated_repository_loads_from_the_cache(server, tmp_path):
    server.files = {
        "tokenizer.json": trained.source("gpt2"),
        "tokenizer_config.json": b'{"pad_token": "<pad>"}',
    }
    for name in server.files:
        server.is_gated = True
        with pytest.raises(FileNotFoundError, match="pass token="):
            load(tmp_path)
        server.is_gated = False
        huggingface_hub.hf_hub_download(NAME, name, cache_dir=tmp_path, token=False)
    server.is_gated = True
    assert load(tmp_path).pad_token == "<pad>"
