"""Serves the trained model, and points every framework at it through the variables that a user would set."""

import os

import pytest

from serving import deploy, serve

# The frameworks read these as they are imported. With them, nothing is sent or fetched beyond loopback.
os.environ |= {
    "DO_NOT_TRACK": "1",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "NO_PROXY": "127.0.0.1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}
KEY = "sesame"


@pytest.fixture(scope="session", params=["server", "router"])
def server(request):
    # The frameworks send no temperature, and a small model that samples sometimes fails the task.
    flags = ["--max-model-len", 2048, "--override-generation-config", '{"temperature": 0}']
    command = [os.environ["SHUNTER_COMMAND"]]
    if request.param == "server":
        with serve(None, *flags, "--api-key", KEY, command=command) as server:
            yield server
    else:
        with deploy(None, flags, flags, router_flags=["--api-key", KEY], command=command) as deployment:
            yield deployment.router


@pytest.fixture(autouse=True)
def environment(server, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_")) and name != "OPENAI_AGENTS_DISABLE_TRACING":
            monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
