"""Fixtures that several test files share. A worker writes each checkpoint, and starts each server, once."""

import os

import hypothesis
import pytest

from serving import serve
from shunter import _core

# Ranks that share the GPU need a hardware queue for each stream, also after another test has started CUDA.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("repeatable")


def pytest_configure(config):
    # The openai client says this of its completions call, which is a route that we serve and must test.
    config.addinivalue_line("filterwarnings", "ignore:deprecated$:DeprecationWarning")
    # torch's threads spin while they wait for each other, which is several times slower on a shared core.
    if "PYTEST_XDIST_WORKER" in os.environ:
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (obstacle := _core.cuda_obstacle()):
        pytest.skip(obstacle)


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    from checkpoints import write_checkpoint  # Imports torch, which takes seconds.

    return write_checkpoint(tmp_path_factory.mktemp("random"), "qwen3_moe")


@pytest.fixture(scope="session")
def reciter_model(tmp_path_factory):
    from reciter import write_reciter

    return write_reciter(tmp_path_factory.mktemp("reciter"))


@pytest.fixture(scope="session")
def prompter_model(tmp_path_factory):
    from reciter import write_prompter

    return write_prompter(tmp_path_factory.mktemp("prompter"))


@pytest.fixture(scope="session")
def endless_model(tmp_path_factory):
    """Quick at each token, but with a context so long that filling it outlasts any test."""
    from checkpoints import write_checkpoint

    sizes = {"hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 64, "num_hidden_layers": 1}
    return write_checkpoint(
        tmp_path_factory.mktemp("endless"), "llama", max_position_embeddings=2**20, **sizes
    )


@pytest.fixture(scope="session")
def random_server(random_model):
    """In float32 on the CPU, where batching does not change the tokens."""
    with serve(random_model, "--dtype", "float32") as server:
        yield server


@pytest.fixture(scope="session")
def reciter(reciter_model):
    with serve(reciter_model) as server:
        yield server
