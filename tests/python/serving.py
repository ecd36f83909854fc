"""Runs `shunter serve` on loopback and talks to it."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

SHUNTER = [sys.executable, "-m", "shunter"]
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
PATIENCE = 120  # Seconds. Only a failing test waits this long.


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {PATIENCE} s for {what}"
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

    def log(self):
        return self.log_file.read_text(errors="replace")

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)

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
        values = re.findall(
            rf"^shunter:{name}{{.*}} (\S+)$", self.fetch("/metrics")[1].decode(), re.MULTILINE
        )
        assert values, name
        return sum(map(float, values))

    def wait_until(self, **metrics):
        wait_for(lambda: all(self.metric(name) == value for name, value in metrics.items()), metrics)

    def wait_until_idle(self):
        self.wait_until(num_requests_running=0, num_requests_waiting=0, kv_cache_usage_perc=0)

    def client(self, api_key="none"):
        import openai

        url = f"http://127.0.0.1:{self.port}/v1"
        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=url, api_key=api_key, max_retries=0, http_client=direct)


@contextmanager
def serve(model, *flags, device="cpu", name="m", command=SHUNTER, env=None):
    """Serves `model`, or the default one if it is None, until the block ends."""
    arguments = [*([model] if model else []), "--port", 0, "--device", device, *flags]
    arguments += ["--served-model-name", name] if name else []
    inherited = {key: value for key, value in os.environ.items() if key != "SHUNTER_API_KEY"}
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [*command, "serve", *map(str, arguments)], stdout=log, stderr=log, env=inherited | (env or {})
        )
        server = Server(process, Path(log.name))

        def address():
            assert process.poll() is None, server.log()
            return re.search(r"at http://127\.0\.0\.1:(\d+)/v1\n", server.log())

        try:
            server.port = int(wait_for(address, "the server to start")[1])
            yield server
            assert "Traceback" not in server.log(), server.log()
        finally:
            process.kill()
            process.wait()
