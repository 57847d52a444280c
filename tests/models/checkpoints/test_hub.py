"""The real hub client, against a small local hub."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from hloserve import LLM
from hloserve.cli.commands import parse_flags
from hloserve.cli.loading import load_llm
from hloserve.common.errors import HloserveError
from hloserve.models.checkpoints.hub import download_text_files
from hloserve.models.checkpoints.text_side import read_text_files
from hloserve.models.resolve import resolve_bundle
from tests.checkpoints import shard_weights, write_json
from tests.gguf_files import write_pair

OLD, NEW = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves `server.commits` as org/model. org/gated is gated; nothing else exists."""

    def do_GET(self):
        self.server.paths.append(path := urlsplit(self.path).path)
        revision = [*re.findall(r"/(?:tree|revision|resolve)/([^/]+)", path), "main"][0]
        commit = self.server.refs.get(revision, revision)
        if (repo := self.server.commits.get(commit)) is None:
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
            return
        paths = filter(Path.is_file, repo.rglob("*"))
        files = {str(file.relative_to(repo)): file.read_bytes() for file in paths}
        hashes = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if "/org/gated" in path:
            self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        elif "/org/model/" not in path + "/":
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": hashes[name]}
                for name, data in files.items()
            ]
            self.reply(200, json.dumps(tree).encode(), {})
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            info = {"id": "org/model", "sha": commit, "siblings": siblings}
            self.reply(200, json.dumps(info).encode(), {})
        else:
            name = path.partition("/resolve/")[2].partition("/")[2]
            self.reply(200, files[name], {"X-Repo-Commit": commit, "ETag": hashes[name]})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tiny_checkpoint, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repo, server.paths = shutil.copytree(tiny_checkpoint, tmp_path / "repo"), []
        server.commits, server.refs = {OLD: server.repo}, {"main": OLD, "v1": OLD}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_id_downloads_only_what_it_needs_and_then_needs_no_network(hub, tiny_bundle, monkeypatch):
    shard_weights(hub.repo)
    (hub.repo / "consolidated.safetensors").write_text("a second copy")
    bundle = resolve_bundle("org/model")
    for name in ("program.mlirbc", "weights.safetensors", "tokenizer.json"):
        assert (bundle / name).read_bytes() == (tiny_bundle / name).read_bytes()
    assert not any("consolidated" in path for path in hub.paths)
    hub.paths.clear()
    assert resolve_bundle("org/model") == bundle
    assert hub.paths == []
    shutil.rmtree(bundle)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (resolve_bundle("org/model") / "program.mlirbc").exists()


def test_a_revision_pins_or_refreshes(hub, tmp_path):
    old = resolve_bundle("org/model")
    hub.commits[NEW], hub.refs["main"] = shutil.copytree(hub.repo, tmp_path / "new"), NEW
    (tmp_path / "new/chat_template.jinja").write_text("newer")
    assert resolve_bundle("org/model") == old
    new = resolve_bundle("org/model", revision="main")
    assert (new / "chat_template.jinja").read_text() == "newer"
    assert resolve_bundle("org/model", revision="v1") == old != new
    hub.paths.clear()
    assert resolve_bundle("org/model") == new
    with load_llm(parse_flags("chat", ["org/model", f"--revision={OLD}", "--num_blocks=8"])) as llm:
        assert llm.bundle == old and hub.paths == []


def test_a_revision_that_cannot_apply_is_refused(hub):
    for model in ("org/model", "org/model:Q8_0"):
        with pytest.raises(HloserveError, match="org/model has no revision 'v2'"):
            LLM(model, revision="v2")
    with pytest.raises(HloserveError, match="revision is for hub ids"):
        LLM(hub.repo, revision="v1")
    with pytest.raises(HloserveError, match="revision is ''"):
        LLM("org/model", revision="")


@pytest.mark.parametrize(
    ("model", "message"),
    [("org/gated", "org/gated is gated; accept its terms"), ("org/modle", "check the spelling")],
)
def test_gated_or_misspelt_id_says_what_to_do(hub, model, message):
    with pytest.raises(HloserveError, match=message):
        resolve_bundle(model)


def test_template_in_a_subfolder_is_downloaded_and_flattened(hub):
    (hub.repo / "additional_chat_templates").mkdir()
    (hub.repo / "additional_chat_templates/tool_use.jinja").write_text("tools")
    texts = read_text_files(download_text_files("org/model"))
    assert texts["chat_template.tool_use.jinja"] == "tools"


def test_new_id_with_no_network_says_so(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(HloserveError, match=r"downloading it failed .* HF_HUB_OFFLINE"):
        resolve_bundle("org/model")


def test_a_type_downloads_only_its_gguf_parts_and_tower_and_then_needs_no_network(hub, tmp_path):
    write_pair(tmp_path, "llama", {}, "Q8_0", parts=8, num_hidden_layers=1)
    (hub.repo / "Q8_0").mkdir()
    for part in tmp_path.glob("*.gguf"):
        part.rename(hub.repo / "Q8_0" / part.name.replace("model", "Tiny-Q8_0"))
    for other in ("Tiny-BF16.gguf", "mmproj-Q8_0.gguf", "mmproj-F16.gguf"):
        (hub.repo / other).write_text("another")
    bundle = resolve_bundle("org/model:q8_0")
    assert {path.rpartition("/")[2] for path in hub.paths if "/resolve/" in path} == {
        f"Tiny-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)
    } | {"mmproj-F16.gguf"}
    hub.paths.clear()
    assert resolve_bundle("org/model:Q8_0") == bundle and hub.paths == []
    with pytest.raises(HloserveError, match=r"has 0 GGUF files of type F16.*Tiny-BF16\.gguf"):
        resolve_bundle("org/model:F16")


def test_a_timeout_that_means_never_still_downloads(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    assert (download_text_files("org/model") / "tokenizer.json").is_file()


def test_pickles_are_not_downloaded(hub):
    (hub.repo / "model.safetensors").rename(hub.repo / "pytorch_model.bin")
    with pytest.raises(HloserveError, match="org/model has only pickled weights"):
        resolve_bundle("org/model")
    assert not any(path.endswith(".bin") for path in hub.paths)


def test_unknown_architecture_is_refused_before_its_weights_download(hub):
    write_json(hub.repo / "config.json", {"model_type": "mamba"})
    with pytest.raises(HloserveError, match="model_type 'mamba'"):
        resolve_bundle("org/model")
    assert not any(path.endswith(".safetensors") for path in hub.paths)
