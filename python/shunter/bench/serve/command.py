"""The flags of `shunter bench serve`. They have the names of vLLM's `bench serve` where it has one."""

import math
import secrets
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from shunter._core import Error, InvalidInput
from shunter.bench.plot_files import check_plot_file
from shunter.bench.serve.endpoint import Endpoint
from shunter.bench.serve.outcome import Run
from shunter.bench.serve.summary import summarize
from shunter.bench.serve.text import as_text
from shunter.bench.serve.workload import COMMON_VOCAB_SIZE, SYLLABLES, PromptFormat, Workload

LARGEST_COUNT = 1 << 24
HIGHEST_LONG_PROMPT_RATE = 1000  # Nothing else bounds their number.
BACKENDS = {"vllm": "/v1/completions", "openai": "/v1/completions", "openai-chat": "/v1/chat/completions"}


def _flag(description: str) -> object:
    return typer.Option(help=description)


def _count(description: str, least: int = 1) -> object:
    return typer.Option(min=least, max=LARGEST_COUNT, help=description)


def serve(
    *,
    base_url: Annotated[str | None, _flag("The server. By default http://HOST:PORT.")] = None,
    host: Annotated[str, _flag("The server's address.")] = "127.0.0.1",
    port: Annotated[int, _flag("Its port.")] = 8000,
    backend: Annotated[str | None, _flag("vllm or openai for completions, or openai-chat.")] = None,
    endpoint: Annotated[str | None, _flag("The route. By default the backend's, or /v1/completions.")] = None,
    model: Annotated[str | None, _flag("By default the first that the server lists.")] = None,
    served_model_name: Annotated[str | None, _flag("The name in requests, if it is not --model.")] = None,
    dataset_name: Annotated[str, _flag("Prompts are always random.")] = "random",
    api_key: Annotated[str | None, typer.Option(envvar="OPENAI_API_KEY", help="A bearer token.")] = None,
    num_prompts: Annotated[int, _count("Requests or conversations, besides long prompts.")] = 1000,
    num_warmups: Annotated[int, _count("Untimed requests to send first, one at a time.", 0)] = 0,
    request_rate: Annotated[float, _flag("Poisson arrivals a second. inf sends all at once.")] = math.inf,
    max_concurrency: Annotated[int | None, _count("Requests in flight, besides long prompts.")] = None,
    random_input_len: Annotated[int, _count("Tokens or words in a prompt, after the prefix.")] = 1024,
    random_output_len: Annotated[int, _count("Tokens to ask for.")] = 128,
    random_prefix_len: Annotated[int, _count("Tokens or words that all prompts begin with.", 0)] = 0,
    random_range_ratio: Annotated[float, _flag("Lengths vary by up to this share, either way.")] = 0,
    num_turns: Annotated[int, _count("Requests in each conversation. Each repeats all before it.")] = 1,
    turn_input_len: Annotated[int | None, _count("New tokens or words in later turns. Default: 128.")] = None,
    turn_pause: Annotated[float | None, _flag("Mean seconds before a later turn. Default: 0.")] = None,
    long_prompt_len: Annotated[int | None, _count("Mix in prompts this long, reported apart.")] = None,
    long_prompt_rate: Annotated[float | None, _flag("Their Poisson arrivals a second. Default: 1.")] = None,
    long_prompt_output_len: Annotated[int | None, _count("Tokens that each asks for. Default: 1.")] = None,
    prompt_format: Annotated[PromptFormat | None, _flag("By default ids, and words for chat.")] = None,
    vocab_size: Annotated[int | None, _count("Ids are below this. By default all of the model's.")] = None,
    seed: Annotated[int | None, _flag("Decides prompts and arrivals. By default a fresh one.")] = None,
    ignore_eos: Annotated[bool | None, _flag("Go on past end tokens. On if the server knows it.")] = None,
    temperature: Annotated[float | None, _flag("By default the server's.")] = None,
    top_p: Annotated[float | None, _flag("Likewise.")] = None,
    top_k: Annotated[int | None, _flag("Likewise.")] = None,
    extra_body: Annotated[str, _flag("JSON fields for every request. A null removes one.")] = "{}",
    request_timeout: Annotated[float, _flag("Seconds after which a request fails.")] = 600,
    plot: Annotated[Path | None, _flag("Draw the distributions and the timeline in this file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    # vLLM's lines have these. Here the server tokenises, no bar is drawn, and every latency is reported.
    _tokenizer: Annotated[str | None, typer.Option("--tokenizer", hidden=True)] = None,
    _trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", hidden=True)] = False,
    _disable_tqdm: Annotated[bool, typer.Option("--disable-tqdm", hidden=True)] = False,
    _percentile_metrics: Annotated[str | None, typer.Option("--percentile-metrics", hidden=True)] = None,
) -> None:
    """Put load on any OpenAI endpoint, and report its throughput and latencies."""
    # Imported here so that the other commands do not wait for aiohttp.
    import uvloop

    from shunter.bench.serve.discovery import discover
    from shunter.bench.serve.load import apply_load
    from shunter.http.app import allow_many_connections

    _require(request_rate > 0, f"--request-rate must be above 0, but is {request_rate}")
    _require(
        0 < request_timeout <= 86400,
        f"--request-timeout must be above 0 and at most 86400, but is {request_timeout}",
    )
    _require(
        0 <= random_range_ratio < 1,
        f"--random-range-ratio must be from 0 to below 1, but is {random_range_ratio}",
    )
    _require(
        long_prompt_len is not None or (long_prompt_rate is None and long_prompt_output_len is None),
        "--long-prompt-rate and --long-prompt-output-len need --long-prompt-len",
    )
    _require(
        long_prompt_rate is None or 0 < long_prompt_rate <= HIGHEST_LONG_PROMPT_RATE,
        f"--long-prompt-rate must be above 0 and up to {HIGHEST_LONG_PROMPT_RATE}, but is {long_prompt_rate}",
    )
    _require(
        num_turns > 1 or (turn_input_len is None and turn_pause is None),
        "--turn-input-len and --turn-pause need --num-turns above 1",
    )
    _require(
        turn_pause is None or 0 <= turn_pause <= 86400,
        f"--turn-pause must be from 0 to 86400, but is {turn_pause}",
    )
    _require(
        dataset_name == "random",
        f"--dataset-name must be random, but is {dataset_name!r}; `vllm bench serve` can send the others",
    )
    _require(
        backend is None or backend in BACKENDS,
        f"--backend must be one of {', '.join(BACKENDS)}, but is {backend!r}",
    )
    backend_path = BACKENDS[backend or "openai"]
    sampling = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
    model = served_model_name or model
    target = Endpoint(
        base_url=base_url or (f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"),
        path=endpoint or backend_path,
        api_key=api_key and api_key.strip(),
        timeout=request_timeout,
        extra_body={**sampling, **_parse_extra_body(extra_body)},
    )
    _require(
        backend is None or target.is_chat == (backend == "openai-chat"),
        f"--backend {backend} needs an --endpoint like {backend_path}, but that is {endpoint}",
    )
    _require(
        not (target.is_chat and prompt_format is PromptFormat.IDS),
        "a chat takes no token ids; leave out --prompt-format",
    )
    draw = _prepare_plot(plot, target.url) if plot else None

    prompt_format = prompt_format or (PromptFormat.WORDS if target.is_chat else PromptFormat.IDS)
    in_words = prompt_format is PromptFormat.WORDS
    server = uvloop.run(discover(target, model, vocabulary=in_words or vocab_size is None, words=in_words))
    if server.extends_openai if ignore_eos is None else ignore_eos:
        target = replace(target, extra_body={"ignore_eos": True} | target.extra_body)
    if num_turns > 1 and not in_words:
        target = replace(target, extra_body={"return_token_ids": True} | target.extra_body)
    workload = Workload(
        num_prompts=num_prompts,
        num_warmups=num_warmups,
        request_rate=request_rate,
        max_concurrency=max_concurrency,
        input_len=random_input_len,
        output_len=random_output_len,
        num_turns=num_turns,
        turn_input_len=turn_input_len or Workload.turn_input_len,
        turn_pause=turn_pause or 0,
        prefix_len=random_prefix_len,
        range_ratio=random_range_ratio,
        long_prompt_len=long_prompt_len,
        long_prompt_rate=long_prompt_rate or 1,
        long_prompt_output_len=long_prompt_output_len or 1,
        prompt_format=prompt_format,
        vocab_size=vocab_size or server.vocab_size or COMMON_VOCAB_SIZE,
        words=max(server.words, SYLLABLES, key=len),
        # With the seed of an earlier run, the server would find the prompts in its prefix cache.
        seed=secrets.randbits(32) if seed is None else seed,
    )

    allow_many_connections()
    run = uvloop.run(apply_load(target, server.model, workload))
    summary = summarize(run, workload)
    typer.echo(msgspec.json.encode(summary).decode() if as_json else as_text(summary))
    if long_prompt_len and summary.long is None:
        typer.echo("warning: the run ended before any long prompt came; raise --long-prompt-rate", err=True)
    if draw:
        draw(run)
    if failed := sum(outcome.failure is not None for outcome in run.outcomes):
        raise Error(f"{failed:,} of {len(run.outcomes):,} requests failed")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise InvalidInput(message)


def _parse_extra_body(text: str) -> dict[str, object]:
    try:
        fields = msgspec.json.decode(text, type=dict[str, object])
    except msgspec.DecodeError as error:
        raise InvalidInput(f"--extra-body must be a JSON object: {error}") from error
    _require(
        fields.get("n") in (None, 1) and fields.get("stream", True) is True,
        "--extra-body cannot change n or stream, because each request is timed as one stream",
    )
    return fields


def _prepare_plot(file: Path, title: str) -> Callable[[Run], None]:
    check_plot_file(file)
    from shunter.bench.serve.plot import draw

    return lambda run: draw(run, title, file)
