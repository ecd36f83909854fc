"""Models by name, from a stand-in for the hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from safetensors.torch import load_file

from checkpoints import save_shards
from commands import failure, run
from reciter import RECITAL

NAME = "yard/reciter"
COMMIT = "c" * 40
SMALL_FILES = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        hub, status, headers = self.server, 200, {}
        hub.paths.append(self.path)
        if NAME not in self.path:
            status, body, headers = 404, b"", {"X-Error-Code": "RepoNotFound"}
        elif "/revision/absent" in self.path:
            status, body, headers = 404, b"", {"X-Error-Code": "RevisionNotFound"}
        elif "/tree/" in self.path:
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": name}
                for name, data in hub.files.items()
            ]
            body = json.dumps(entries).encode()
        elif self.path.startswith("/api/"):
            body = json.dumps(
                {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": n} for n in hub.files]}
            ).encode()
        elif (name := self.path.rpartition("/")[2]) in hub.files:
            hub.fetched.add(name)
            body = hub.files[name]
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}
        else:
            status, body, headers = 404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        return body


@pytest.fixture
def hub(reciter_model, tmp_path):
    folder = shutil.copytree(reciter_model, tmp_path / "published")
    save_shards(folder, load_file(folder / "model.safetensors"), 2)
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        server.files |= {"modeling.py": b"print()", "pytorch_model.bin": b"pickle"}
        server.fetched, server.paths = set(), []
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
        }
        server.env |= {
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_only_what_is_needed_is_downloaded_and_then_it_works_offline(hub):
    command = ["generate", NAME, "Hello", "--device", "cpu"]
    assert run(*command, env=hub.env).stdout == RECITAL + "\n"
    shards = {f"model-0000{index}-of-00002.safetensors" for index in (1, 2)}
    assert hub.fetched == SMALL_FILES | shards | {"model.safetensors.index.json"}

    cached = run(*command, env=hub.env)
    assert (cached.stdout, cached.stderr) == (RECITAL + "\n", "")
    hub.shutdown()
    hub.server_close()
    assert run(*command, env=hub.env).stdout == RECITAL + "\n"
    assert run(*command, env=hub.env | {"HF_HUB_OFFLINE": "1"}).stdout == RECITAL + "\n"


def test_a_revision_is_asked_for_and_then_found_in_the_cache(hub):
    command = ["generate", NAME, "Hello", "--device", "cpu", "--revision"]
    assert run(*command, "v2", env=hub.env).stdout == RECITAL + "\n"
    assert f"/api/models/{NAME}/revision/v2" in hub.paths
    assert [path for path in hub.paths if "main" in path] == []
    assert run(*command, "v2", env=hub.env | {"HF_HUB_OFFLINE": "1"}).stdout == RECITAL + "\n"
    assert "no branch, tag or commit named 'absent'" in failure(*command, "absent", env=hub.env)


def test_an_index_that_an_earlier_save_left_does_not_hide_the_weights(hub):
    hub.files["model.safetensors"] = hub.files["consolidated.safetensors"]
    del hub.files["model-00002-of-00002.safetensors"]
    assert run("generate", NAME, "Hello", "--device", "cpu", env=hub.env).stdout == RECITAL + "\n"
    assert hub.fetched == SMALL_FILES | {"model.safetensors", "model.safetensors.index.json"}


def test_dummy_weights_download_no_weights(hub):
    flags = ["--load-format", "dummy", "--max-tokens", 1, "--device", "cpu"]
    assert run("generate", NAME, "Hello", *flags, env=hub.env).returncode == 0
    assert hub.fetched == SMALL_FILES


def test_a_format_that_is_declared_beside_the_config_is_downloaded(hub):
    hub.files["hf_quant_config.json"] = b'{"quantization": {"quant_algo": "INT4_AWQ"}}'
    flags = ["--load-format", "dummy", "--device", "cpu"]
    assert "INT4_AWQ" in failure("generate", NAME, "Hello", *flags, env=hub.env)


def test_a_draft_model_needs_only_its_weights(hub, reciter_model, prompter_model):
    hub.files = dict.fromkeys(("README.md", "modeling.py"), b"text")
    hub.files["model.safetensors"] = (prompter_model / "model.safetensors").read_bytes()
    speculation = json.dumps({"method": "mtp", "model": NAME})
    command = ["generate", reciter_model, "Hello", "--device", "cpu", "--speculative-config", speculation]
    assert run(*command, env=hub.env).stdout == RECITAL + "\n"
    assert hub.fetched == {"model.safetensors"}
    assert run(*command, env=hub.env | {"HF_HUB_OFFLINE": "1"}).stdout == RECITAL + "\n"


def test_a_name_that_cannot_be_had_gets_one_line(hub):
    assert "neither a folder nor a model on the hub" in failure("generate", "yard/typo", "Hello", env=hub.env)
    assert "not in the cache" in failure("generate", NAME, "Hello", env=hub.env | {"HF_HUB_OFFLINE": "1"})
