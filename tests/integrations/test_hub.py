"""The real `huggingface_hub` client, against a small hub on loopback."""

import hashlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.utils import _http
from safetensors.torch import load_file, save

import lora_fx as lx
from lora_fx.cli import main
from tests.helpers.folders import CONFIG, WEIGHTS, output, write
from tests.helpers.scalars import P, Q, one

NAME = "owner/name"


class Hub(ThreadingHTTPServer):
    """One repository. `faults` maps a file's name to the status and error code that it gets."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.branches, self.faults = {}, {}, {}
        self.token, self.after_download = None, lambda: None

    def push(self, folder, branch="main"):
        commit = f"{len(self.commits) + 1:040x}"
        files = [path for path in folder.rglob("*") if path.is_file()]
        self.commits[commit] = {p.relative_to(folder).as_posix(): p.read_bytes() for p in files}
        self.branches[branch] = commit


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        if not self.path.startswith(f"/{NAME}/resolve/"):
            return self.answer(404, "RepoNotFound")
        revision, file = self.path.split("/", 5)[4:]
        commit = hub.branches.get(revision, revision)
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401, "GatedRepo")
        if file in hub.faults:
            return self.answer(*hub.faults[file])
        if commit not in hub.commits:
            return self.answer(404, "RevisionNotFound")
        if file not in hub.commits[commit]:
            return self.answer(404, "EntryNotFound", commit)
        if self.command == "GET":
            hub.after_download()
        return self.answer(200, None, commit, hub.commits[commit][file])

    do_GET = do_HEAD

    def answer(self, status, code=None, commit=None, body=b""):
        self.send_response(status)
        etag = hashlib.sha256(body).hexdigest()
        headers = {"X-Error-Code": code, "X-Repo-Commit": commit, "ETag": f'"{etag}"'}
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    with Hub() as server:
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path_factory.mktemp("cache")),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        # The client tries again for 20 seconds before it gives up.
        monkeypatch.setattr(
            _http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
        )
        _http.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
        _http.close_session()


def test_a_revision_a_subfolder_and_a_filename(hub, tmp_path, capsys):
    lx.save(P(), tmp_path)
    hub.push(tmp_path)
    lx.save(Q(), tmp_path / "sub")
    style = {"lora_unet_0.lora_down.weight": one(), "lora_unet_0.lora_up.weight": 9 * one()}
    (tmp_path / "style.safetensors").write_bytes(save(style))
    hub.push(tmp_path, "v2")
    assert output(NAME) == 3
    assert output(NAME, revision="v2", subfolder="sub") == 7
    assert output(NAME, revision="v2", filename=f"sub/{WEIGHTS}") == 7
    assert output(NAME, revision="v2", filename="style.safetensors") == 10
    assert main(["inspect", NAME, "--revision", "v2", "--filename", "style.safetensors"]) == 0
    assert "1 layers" in capsys.readouterr().out
    for name, options, message in [
        (NAME, {"subfolder": "sub"}, "has no 'sub/adapter_model.safetensors'"),
        (NAME, {"revision": "v3"}, "no such revision"),
        ("owner/other", {}, "no such repository"),
    ]:
        with pytest.raises(lx.FileError, match=message):
            output(name, **options)


def test_the_config_comes_from_the_commit_of_the_weights(hub, tmp_path):
    hub.push(write(tmp_path / "first"))
    later = write(tmp_path / "second", {"0.lora_B.weight": 3 * one()}, lora_alpha=4)
    hub.after_download = lambda: hub.push(later)
    assert [output(NAME), output(NAME)] == [3, 13]


@pytest.mark.parametrize("file", [CONFIG, WEIGHTS])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((429,), "rate limit"),
        ((503,), "outage"),
        ((403, "GatedRepo"), "gated"),
        ((403,), "access was refused"),
        ((404,), "request failed"),  # a proxy's, not the hub's word on the file
    ],
)
def test_a_failure_is_not_taken_for_an_absent_file(hub, tmp_path, file, fault, message):
    torch.save(load_file(write(tmp_path) / WEIGHTS), tmp_path / "adapter_model.bin")
    hub.push(tmp_path)
    hub.faults[file] = fault
    with pytest.raises(lx.FileError, match=f"did not give its {file}.*{message}"):
        output(NAME, alpha=2)
    hub.faults.clear()
    assert output(NAME) == 3


def test_a_token(hub, tmp_path):
    hub.push(write(tmp_path))
    hub.token = "made-up"
    with pytest.raises(lx.FileError, match="gated.*token="):
        output(NAME)
    assert output(NAME, token="made-up") == 3


def test_a_true_404_is_remembered_offline(hub, tmp_path, monkeypatch):
    torch.save(load_file(write(tmp_path) / WEIGHTS), tmp_path / "adapter_model.bin")
    for name in (WEIGHTS, CONFIG):
        (tmp_path / name).unlink()
    hub.push(tmp_path)
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        with pytest.raises(lx.FileError, match="alpha is unknown"):
            output(NAME)
        assert output(NAME, alpha=2) == 5
    with pytest.raises(lx.FileError, match="HF_HUB_OFFLINE"):
        output("owner/other")
