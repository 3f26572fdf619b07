"""The loaders take `from_pretrained`'s hub arguments."""

import hashlib
import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch

from poebridge_fast import load_draft_model, load_target, toy
from poebridge_fast.models.checkpoints.checkpoint import find_tokenizer
from poebridge_fast.models.checkpoints.loading import load_with_tokenizer

TOKEN, COMMIT = "hf_only_for_this_test", "1" * 40
DRAFTS = {"masked": toy.DRAFT, "block": toy.BLOCK_DRAFT, "causal": toy.TARGET}


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Puts a folder into a cache of its own as lab/model, and gives the arguments that find it there."""
    monkeypatch.setattr(
        "huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True
    )  # it goes online by itself
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it went to the network"))

    def cache(folder, revision=None, subfolder=""):
        repository = tmp_path / "cache" / "models--lab--model"
        shutil.copytree(folder, repository / "snapshots" / COMMIT / subfolder)
        (repository / "refs").mkdir()
        (repository / "refs" / (revision or "main")).write_text(COMMIT)
        found = {"cache_dir": repository.parent, "revision": revision, "subfolder": subfolder}
        return found | {"local_files_only": True, "token": TOKEN}

    return cache


@pytest.mark.parametrize("quantize", [None, "fp8"])
@pytest.mark.parametrize("place", [{}, {"revision": "v1", "subfolder": "final"}], ids=["main", "deeper"])
def test_a_target_and_later_its_tokenizer_come_from_the_cache(cached, tmp_path, place, quantize):
    model, tokenizer = load_with_tokenizer(
        "lab/model", "cpu", quantize=quantize, **cached(toy.TARGET, **place)
    )
    stock = load_target(toy.TARGET, "cpu", quantize=quantize)
    torch.testing.assert_close(dict(model.named_parameters()), dict(stock.named_parameters()), atol=0, rtol=0)
    assert model.generation_config.to_dict() == stock.generation_config.to_dict()
    assert find_tokenizer(model).get_vocab() == tokenizer.get_vocab()
    assert TOKEN.encode() not in pickle.dumps((model, tokenizer))


@pytest.mark.parametrize("kind", DRAFTS)
def test_so_does_a_drafter(cached, kind):
    draft = load_draft_model("lab/model", "cpu", **cached(DRAFTS[kind]))
    assert draft.kind == kind and TOKEN.encode() not in pickle.dumps(draft)


def test_a_folder_may_have_a_subfolder():
    assert load_draft_model(Path(toy.TARGET).parent, "cpu", subfolder="block", token=False).kind == "block"


@pytest.mark.parametrize("load", [load_target, load_draft_model])
def test_errors_name_the_cause_and_never_the_token(cached, load):
    given = cached(toy.TARGET)
    for name, changes, kind, cause in [
        ("lab/absent", {}, ValueError, "no checkpoint folder or reachable hub model"),
        ("lab/model", {"revision": "v2"}, ValueError, "no checkpoint folder or reachable hub model"),
        ("lab/model", {"token": f"{TOKEN}\n"}, ValueError, "token must be"),
        ("lab/model", {"trust_remote_code": True}, TypeError, "trust_remote_code"),
        (toy.TARGET, {"revision": "v1"}, ValueError, "is for a hub model"),
    ]:
        with pytest.raises(kind, match=cause) as raised:
            load(name, "cpu", **given | changes)
        assert TOKEN not in str(raised.value)


class PrivateHub(BaseHTTPRequestHandler):
    """Serves the toy target under any name, to those who have the token."""

    def do_GET(self):
        file = Path(toy.TARGET, self.path.rpartition("/")[2])
        status, body, headers = 200, b"[]", {"X-Repo-Commit": COMMIT}
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            status, headers = 401, {"X-Error-Code": "RepoNotFound"}
        elif "/resolve/" in self.path and file.is_file():
            body = file.read_bytes()
            self.server.downloads += [file.name] * (self.command == "GET")
        elif "/resolve/" in self.path:
            status, headers = 404, headers | {"X-Error-Code": "EntryNotFound"}
        elif "/tree/" not in self.path:
            body = json.dumps({"id": "lab/model", "sha": COMMIT}).encode()
        self.send_response(status)
        for name, value in (
            headers | {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest()}
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET


@pytest.mark.slow
def test_a_private_model_downloads_with_its_token(tmp_path):
    """In a process of its own, since the hub's client reads its address on import."""
    script = f"""
import pytest, torch
from poebridge_fast import fast_generate, load_target
with pytest.raises(ValueError, match="reachable hub model"):
    load_target("lab/model", "cpu", cache_dir="cache")
for again in (False, False, True):
    model = load_target("lab/model", "cpu", token="{TOKEN}", cache_dir="cache", force_download=again)
fast_generate(model, torch.tensor([[5]]), max_new_tokens=2, stop_strings=["."])  # it needs the tokenizer
model.save_pretrained("saved")
"""
    with ThreadingHTTPServer(("127.0.0.1", 0), PrivateHub) as server:
        server.downloads = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        env = {name: x for name, x in os.environ.items() if not name.startswith("HF_")} | own
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        done = subprocess.run(
            [sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        server.shutdown()
    assert done.returncode == 0, done.stderr
    assert server.downloads.count("model.safetensors") == 2
    assert not list(tmp_path.glob("home/hub/models*")) and TOKEN not in done.stdout + done.stderr
    assert not any(TOKEN.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
