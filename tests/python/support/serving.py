"""Runs `shunter serve` and `shunter route` on loopback and talks to them."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

SHUNTER = [sys.executable, "-m", "shunter"]
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
WAIT_SECONDS = 120  # Seconds. Only a failing test waits this long.
SECRETS = ("SHUNTER_API_KEY", "SHUNTER_CLUSTER_SECRET")


def wait_for(condition, what):
    deadline = time.monotonic() + WAIT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {WAIT_SECONDS} s for {what}"
        time.sleep(0.02)
    return result


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def read_events(response):
    """Each server-sent event's JSON, or "[DONE]"."""
    while line := response.readline():
        assert line.startswith(b"data: "), line
        assert response.readline() == b"\n"
        data = line.removeprefix(b"data: ").strip()
        yield "[DONE]" if data == b"[DONE]" else strict_json(data)


@dataclass
class Server:
    process: subprocess.Popen
    log_file: Path
    port: int = 0

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def log(self):
        return self.log_file.read_text(errors="replace")

    def wait_until_listening(self):
        def address():
            assert self.process.poll() is None, self.log()
            return re.search(r"at http://127\.0\.0\.1:(\d+)/v1\b", self.log())

        self.port = int(wait_for(address, "the server to start")[1])
        return self

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=WAIT_SECONDS)

    def begin(self, path, body=None, headers=None, method=None):
        """Sends a request and returns its connection. Closing that is a disconnect."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection = self.connect()
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def fetch(self, *request, **options):
        with closing(self.begin(*request, **options)) as connection:
            response = connection.getresponse()
            return response.status, response.read()

    def post(self, path, body):
        status, answer = self.fetch(path, body)
        assert status == 200, answer
        return strict_json(answer)

    def complete(self, prompt, **fields):
        """The first choice, with its token ids."""
        return self.post(COMPLETIONS, {"prompt": prompt, "return_token_ids": True} | fields)["choices"][0]

    def stream(self, path, body):
        with closing(self.begin(path, body | {"stream": True})) as connection:
            response = connection.getresponse()
            assert (response.status, response.headers["Content-Type"]) == (200, "text/event-stream")
            *chunks, last = read_events(response)
        assert last == "[DONE]"
        return chunks

    def refusal(self, *request, **options):
        """The status and the error of an answer that must be in OpenAI's error shape."""
        status, answer = self.fetch(*request, **options)
        assert status >= 400, answer
        error = strict_json(answer)["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        return status, error

    def metric(self, name):
        """Summed over its labels."""
        page = self.fetch("/metrics/experts" if name == "expert_tokens_total" else "/metrics")[1].decode()
        values = re.findall(rf"^shunter:{name}(?:{{.*}})? (\S+)$", page, re.MULTILINE)
        assert values, name
        return sum(map(float, values))

    def wait_until(self, **metrics):
        wait_for(lambda: all(self.metric(name) == value for name, value in metrics.items()), metrics)

    def wait_until_idle(self):
        self.wait_until(num_requests_running=0, num_requests_waiting=0, kv_cache_usage_perc=0)

    def client(self, api_key="none"):
        import openai

        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, http_client=direct)

    def anthropic_client(self, api_key="none"):
        import anthropic

        direct = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(base_url=self.url, api_key=api_key, max_retries=0, http_client=direct)


@contextmanager
def launch(*command, env=None):
    """Runs a command that will listen, until the block ends. Does not wait for it to start."""
    inherited = {key: value for key, value in os.environ.items() if key not in SECRETS}
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([*map(str, command)], stdout=log, stderr=log, env=inherited | (env or {}))
        server = Server(process, Path(log.name))
        try:
            yield server
            assert "Traceback" not in server.log(), server.log()
        finally:
            process.kill()
            process.wait()


def launch_server(model, *flags, device="cpu", name="m", command=SHUNTER, env=None):
    arguments = [*([model] if model else []), "--port", 0, "--device", device, *flags]
    arguments += ["--served-model-name", name] if name else []
    return launch(*command, "serve", *arguments, env=env)


@contextmanager
def serve(model, *flags, **options):
    """Serves `model`, or the default one if it is None, until the block ends."""
    with launch_server(model, *flags, **options) as server:
        yield server.wait_until_listening()


@contextmanager
def route(*flags, command=SHUNTER, env=None):
    """Runs a router until the block ends. It may have no healthy replica yet."""
    with launch(*command, "route", "--port", 0, *flags, env=env) as router:
        yield router.wait_until_listening()


@dataclass
class Deployment:
    router: Server
    prefiller: Server
    decoder: Server


@contextmanager
def deploy(model, prefill_flags=(), decode_flags=(), device="cpu", *, router_flags=(), **options):
    """A prefiller, a decoder and a healthy router in front of them, until the block ends."""
    with ExitStack() as stack:
        prefiller, decoder = (
            stack.enter_context(
                launch_server(model, "--role", role, "--transport", "tcp", *flags, device=device, **options)
            )
            for role, flags in (("prefill", prefill_flags), ("decode", decode_flags))
        )
        replicas = ["--prefill", prefiller.wait_until_listening().url]
        replicas += ["--decode", decoder.wait_until_listening().url]
        router = stack.enter_context(route(*replicas, *router_flags, **options))
        wait_for(lambda: router.fetch("/health")[0] == 200, "the router to be healthy")
        yield Deployment(router, prefiller, decoder)
