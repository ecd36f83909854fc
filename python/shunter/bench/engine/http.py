"""A server with random weights in a process of its own, under the load generator."""

import json
import os
import queue
import re
import subprocess
import sys
import tempfile
import threading
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import tokenizers

from shunter.bench.driver import PATIENCE_SECONDS
from shunter.bench.engine.check import EngineCheck
from shunter.bench.engine.steps import routing_details
from shunter.bench.floors import Sizes
from shunter.bench.report import CheckFailed, Machine, Result
from shunter.bench.serve.endpoint import Endpoint
from shunter.bench.serve.summary import GroupSummary, summarize
from shunter.bench.serve.workload import PromptFormat, Workload
from shunter.model_info.presets import Config


@dataclass(frozen=True)
class Streams:
    """All start at once. The time and the work are those of one output token, with prefill's share."""

    count: int
    input_len: int
    output_len: int

    def measure(self, machine: Machine, config: Config) -> Result:
        check_error = EngineCheck(config, machine.device, self.count).decode(self.count)
        flags = {
            "device": machine.device,
            "max-num-seqs": self.count,
            "max-model-len": self.input_len + self.output_len,
        }
        with _serving(config, flags) as url:
            summary = self._load(url, config["vocab_size"])
            touched = _metric(url, "experts_touched_total") / _metric(url, "steps_total")
        tokens = self.count * self.output_len
        if summary.output_tokens != tokens:
            raise CheckFailed(f"{summary.output_tokens:,} of {tokens:,} tokens came: {summary.failures}")

        sizes, seconds = Sizes.of(config), summary.duration_s / tokens
        details = routing_details(touched, sizes.uniformly_touched(self.count), seconds)
        if between := summary.latency_ms["itl"]:
            details |= {"median_ms_between_tokens": between.p50}
        step = sizes.work(self.count, 1, self.input_len + self.output_len / 2, touched)
        prompts = sizes.work(self.count, self.input_len, self.input_len, touched)
        work = step / self.count + prompts / tokens
        return Result(machine, seconds, work, check_error, tokens=1, details=details)

    def _load(self, url: str, vocab_size: int) -> GroupSummary:
        # Imported here so that the other commands do not wait for aiohttp.
        import uvloop

        from shunter.bench.serve.discovery import discover
        from shunter.bench.serve.load import apply_load

        endpoint = Endpoint(
            base_url=url,
            path="/v1/completions",
            api_key=None,
            timeout=PATIENCE_SECONDS,
            extra_body={"ignore_eos": True},
        )
        workload = Workload(
            num_prompts=self.count,
            input_len=self.input_len,
            output_len=self.output_len,
            prompt_format=PromptFormat.IDS,
            vocab_size=vocab_size,
        )
        server = uvloop.run(discover(endpoint, None, vocabulary=False, words=False))
        return summarize(uvloop.run(apply_load(endpoint, server.model, workload)), workload).ordinary


@contextmanager
def _serving(config: Config, flags: dict[str, object]) -> Iterator[str]:
    """Yields the URL. Every token has a word, so that the server has text to stream."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        words = tokenizers.models.WordLevel(
            {f" w{token}": token for token in range(config["vocab_size"])}, " w0"
        )
        tokenizers.Tokenizer(words).save(f"{folder}/tokenizer.json")
        command = [sys.executable, "-m", "shunter", "serve", folder, "--load-format=dummy", "--port=0"]
        command += [f"--{name}={value}" for name, value in flags.items()]
        environment = {name: value for name, value in os.environ.items() if name != "SHUNTER_API_KEY"}
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
            try:
                yield _await_url(server)
            finally:
                server.kill()


def _await_url(server: subprocess.Popen[str]) -> str:
    lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def read() -> None:
        for line in server.stderr or ():
            lines.put(line)
        lines.put(None)

    threading.Thread(target=read, daemon=True).start()
    last = "it said nothing"
    with suppress(queue.Empty):
        while line := lines.get(timeout=PATIENCE_SECONDS):
            if found := re.search(r"Serving .* at (http://\S+)/v1", line):
                return found[1]
            last = line.strip()
    raise CheckFailed(f"the server did not start: {last}")


def _metric(url: str, name: str) -> float:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{url}/metrics", timeout=PATIENCE_SECONDS) as answer:
        lines: list[str] = answer.read().decode().splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"shunter:{name}{{"))
