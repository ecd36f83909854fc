"""A server with random weights in a process of its own, under the load generator."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import tokenizers

from shunter.bench.driver import TIMEOUT_SECONDS
from shunter.bench.engine.check import EngineCheck
from shunter.bench.engine.server_process import metric, serving
from shunter.bench.engine.steps import routing_details
from shunter.bench.floors import step_work, uniformly_touched
from shunter.bench.report import CheckFailed, Machine, Result
from shunter.bench.serve.endpoint import Endpoint
from shunter.bench.serve.summary import GroupSummary, summarize
from shunter.bench.serve.workload import PromptFormat, Workload
from shunter.model_info.facts import Config, ModelInfo, as_folder


@dataclass(frozen=True)
class Streams:
    """All streams start at once. The time and the work are per output token, prefill included."""

    count: int
    input_len: int
    output_len: int

    def measure(self, machine: Machine, config: Config) -> Result:
        check_error = EngineCheck(config, machine.device, self.count).decode(self.count)
        model = ModelInfo.of(config)
        flags = {
            "device": machine.device,
            "max-num-seqs": self.count,
            "max-model-len": self.input_len + self.output_len,
        }
        workload = Workload(
            num_prompts=self.count,
            input_len=self.input_len,
            output_len=self.output_len,
            prompt_format=PromptFormat.IDS,
            vocab_size=model.shape.vocabulary,
        )
        with _serving(config, model.shape.vocabulary, flags) as url:
            summary = apply_workload(url, workload)
            touched = metric(url, "experts_touched_total") / metric(url, "steps_total")
        tokens = self.count * self.output_len
        if summary.output_tokens != tokens:
            raise CheckFailed(f"{summary.output_tokens:,} of {tokens:,} tokens came: {summary.failures}")

        seconds = summary.duration_s / tokens
        details = routing_details(touched, uniformly_touched(model, self.count), seconds)
        if between := summary.latency_ms["itl"]:
            details |= {"median_ms_between_tokens": between.p50}
        step = step_work(model, self.count, 1, self.input_len + self.output_len / 2, touched)
        prompts = step_work(model, self.count, self.input_len, self.input_len, touched)
        work = step / self.count + prompts / tokens
        return Result(machine, seconds, work, check_error, tokens=1, details=details)


def apply_workload(url: str, workload: Workload, **extra_body: object) -> GroupSummary:
    # Imported here so that the other commands do not wait for aiohttp.
    import uvloop

    from shunter.bench.serve.discovery import discover
    from shunter.bench.serve.load import apply_load

    endpoint = Endpoint(
        base_url=url,
        path="/v1/completions",
        api_key=None,
        timeout=TIMEOUT_SECONDS,
        extra_body={"ignore_eos": True} | extra_body,
    )
    server = uvloop.run(discover(endpoint, None, vocabulary=False, words=False))
    return summarize(uvloop.run(apply_load(endpoint, server.model, workload)), workload).ordinary


@contextmanager
def _serving(config: Config, vocab_size: int, flags: dict[str, object]) -> Iterator[str]:
    """Yields the URL. Every token has a word, so that the server has text to stream."""
    with as_folder(config) as folder:
        words = tokenizers.models.WordLevel({f" w{token}": token for token in range(vocab_size)}, " w0")
        tokenizers.Tokenizer(words).save(f"{folder}/tokenizer.json")
        with serving(folder, flags) as server:
            yield server.url
