"""Shunter installs as a user would install it, and then runs away from the checkout, without a driver."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from serving import CHAT, serve

ROOT = Path(__file__).resolve().parents[3]

pytestmark = pytest.mark.timeout(1800)  # With a cold ccache, each test compiles everything.


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("packaging")


@pytest.fixture(scope="module")
def environment(home):
    # The sources land in TMPDIR. Building at the depth that scripts/test does reuses its ccache entries.
    build = {"TMPDIR": str(home), "CCACHE_BASEDIR": str(home), "SKBUILD_BUILD_DIR": "build/test"}
    # This reaches the pip that fills each isolated build environment too, where most modules go unused.
    no_bytecode = {"PIP_COMPILE": "0"}
    return os.environ | build | no_bytecode | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ""}


@pytest.fixture(scope="module")
def run(home, environment):
    def run(*command, status=0):
        done = subprocess.run(command, cwd=home, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


@pytest.fixture(scope="module")
def sdist(home, run):
    run(sys.executable, "-m", "build", "--sdist", "--outdir", home, ROOT)
    (archive,) = home.glob("shunter-*.tar.gz")
    return archive


def from_wheel(home, run, sdist):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", home, sdist)
    (wheel,) = home.glob("shunter-*.whl")
    return wheel


def from_git(home, run, sdist):
    """A repository of the working tree, so that uncommitted changes are tested too."""
    run("tar", "-xf", sdist)
    source = home / sdist.name.removesuffix(".tar.gz")
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message=Test")
    return f"git+{source.as_uri()}"


@pytest.fixture(scope="module", params=[from_wheel, from_git])
def venv(request, home, run, sdist):
    folder = home / request.param.__name__
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", request.param(home, run, sdist))
    yield folder
    shutil.rmtree(folder)


def test_it_holds_the_package_and_needs_neither_torch_nor_cuda_libraries(venv, run):
    files = run(venv / "bin/pip", "show", "--files", "shunter")
    assert "shunter/_core.pyi" in files
    assert "licenses/LICENSE" in files
    assert not re.search(r"\.(a|h|cpp)$", files, re.MULTILINE)
    assert "torch" not in run(venv / "bin/pip", "list")
    (extension,) = venv.glob("lib/*/site-packages/shunter/_core*.so")
    assert not re.search(r"NEEDED.*libcu", run("readelf", "--dynamic", extension))


def test_it_serves_without_a_gpu(venv, random_model, environment):
    with serve(random_model, device="auto", command=[venv / "bin/shunter"], env=environment) as server:
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5, "ignore_eos": True}
        assert server.post(CHAT, chat)["usage"]["completion_tokens"] == 5


def test_asking_for_a_missing_gpu_says_why(venv, random_model, run):
    message = run(venv / "bin/shunter", "generate", random_model, "Hi", "--device", "cuda", status=1)
    assert "Traceback" not in message
    assert ("without the CUDA toolkit" in message) == (shutil.which("nvcc") is None), message
