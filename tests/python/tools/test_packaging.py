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
    """A manylinux wheel, as from scripts/build-wheel, but with the settings whose objects are in ccache."""
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", home, sdist)
    (wheel,) = home.glob("shunter-*.whl")
    path = f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}"  # auditwheel runs patchelf.
    run("env", path, "auditwheel", "repair", "--wheel-dir", home / "dist", wheel)
    (repaired,) = home.glob("dist/shunter-*manylinux*.whl")
    return repaired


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
        mapped = Path(f"/proc/{server.process.pid}/maps").read_text()
    (highway,) = set(re.findall(r"/\S*libhwy\S*", mapped))
    assert Path(highway).is_relative_to(venv) == (venv.name == "from_wheel")


def in_setup(command, folder, **programs):
    """Runs a command after scripts/setup.sh, with only `programs` on the PATH."""
    for name, script in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    script = f"set -euo pipefail; source {ROOT}/scripts/setup.sh; PATH={folder}; {command}"
    return subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True)


@pytest.mark.parametrize(
    ("programs", "settings"),
    [
        ({"nvcc": ""}, "OFF"),
        ({"nvcc": "", "nvidia-smi": "echo 8.0"}, "OFF"),
        ({"nvidia-smi": "echo 9.0"}, "OFF"),
        ({"nvcc": "", "nvidia-smi": "echo 9.0; echo 9.0"}, "ON;SHUNTER_CUDA_ARCHITECTURES=90"),
        ({"nvcc": "", "nvidia-smi": "echo 10.3"}, "ON;SHUNTER_CUDA_ARCHITECTURES=100"),
    ],
)
def test_the_serve_script_builds_cuda_only_for_a_gpu_that_is_there(tmp_path, programs, settings):
    done = in_setup("serving_settings", tmp_path, **programs)
    assert done.stdout == f"SHUNTER_CUDA={settings}\n"
    assert ("nvcc is not on PATH" in done.stderr) == ("nvcc" not in programs)


def test_a_build_shows_its_progress_in_twenty_lines(tmp_path):
    ninja = 'for step in {1..300}; do echo "  [$step/300] Building CXX object $step.o"; done'
    tee = f'exec {shutil.which("tee")} "$@"'
    lines = in_setup(f"{ninja} | show_progress {tmp_path}/log", tmp_path, tee=tee).stderr.splitlines()
    assert [line.split()[2] for line in lines] == [str(step) for step in range(15, 301, 15)]
    assert len((tmp_path / "log").read_text().splitlines()) == 300


def test_asking_for_a_missing_gpu_says_why(venv, random_model, run):
    message = run(venv / "bin/shunter", "generate", random_model, "Hi", "--device", "cuda", status=1)
    assert "Traceback" not in message
    assert ("without the CUDA toolkit" in message) == (shutil.which("nvcc") is None), message
