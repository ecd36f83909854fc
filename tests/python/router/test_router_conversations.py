"""Conversations through a router of two processes, a prefiller and two decoders, all real."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from checkpoints import write_checkpoint
from drafting import write_speculator
from serving import CHAT, COMPLETIONS, deploy, launch_server, route, serve, strict_json, wait_for

FLAGS = ("--dtype", "float32", "--cpu-threads", 1, "--kv-cache-memory-bytes", 2**25, "--max-num-seqs", 16)
LOCAL_TOKENS = 130
PAGE = 64


@pytest.fixture(scope="module", params=["qwen3_moe", "qwen3_5"])
def fleet(request, tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("model"), request.param)
    replica = (*FLAGS, "--transport", "tcp", "--role")
    all_flags = [FLAGS, (*replica, "prefill"), (*replica, "decode"), (*replica, "decode", "-dp", 2)]
    all_flags[2] += ("--api-server-count", 2)
    with ExitStack() as stack:
        servers = [stack.enter_context(launch_server(model, *flags)) for flags in all_flags]
        combined, prefiller, *decoders = (server.wait_until_listening() for server in servers)
        flags = ["--prefill", prefiller.url, *(f"--decode={decoder.url}" for decoder in decoders)]
        flags += ["--max-local-prefill-tokens", LOCAL_TOKENS]
        router = stack.enter_context(route(*flags, "--api-server-count", 2))
        wait_for(lambda: router.fetch("/health")[0] == 200, "the router to be healthy")
        yield SimpleNamespace(
            combined=combined, prefiller=prefiller, decoders=decoders, router=router, router_flags=flags
        )


def take_turn(fleet, history, new_tokens, router=None, key="a"):
    """Extends `history` by a question and its answer. Says which decoder answered, and what that took."""

    def counts():
        made = [decoder.metric("generation_tokens_total") for decoder in fleet.decoders]
        return [*made, fleet.prefiller.metric("handoff_bytes_total")]

    history += random.Random(len(history)).choices(range(200), k=new_tokens)
    body = {"prompt": history, "max_tokens": 20, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    before = counts()
    status, answer = (router or fleet.router).fetch(COMPLETIONS, body, {"Authorization": f"Bearer {key}"})
    assert status == 200, answer
    fleet.prefiller.wait_until_idle()
    *made, sent = (now - then for now, then in zip(counts(), before, strict=True))
    answer = strict_json(answer)
    assert answer["choices"] == fleet.combined.post(COMPLETIONS, body)["choices"]
    history += answer["choices"][0]["token_ids"]
    cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    return SimpleNamespace(decoder=made.index(20), sent=sent, cached=cached)


def test_turns_return_to_their_decoder_which_computes_short_ones_itself(fleet):
    histories = [[first] for first in range(3)]  # With an odd number, taking turns would alternate.
    firsts = [take_turn(fleet, history, 179) for history in histories]
    assert {turn.decoder for turn in firsts} == {0, 1}
    assert all(turn.cached == 0 and turn.sent > 0 for turn in firsts)
    for _ in range(2):
        for history, first in zip(histories, firsts, strict=True):
            reusable = (len(history) - 1) // PAGE * PAGE
            turn = take_turn(fleet, history, 44)
            assert (turn.decoder, turn.sent, turn.cached) == (first.decoder, 0, reusable)
    assert fleet.router.metric("router_local_prefills_total") >= 6


def test_a_long_turn_is_handed_off_without_the_pages_that_the_decoder_has(fleet):
    history = [10]
    first = take_turn(fleet, history, 7 * PAGE)
    turn = take_turn(fleet, history, 3 * PAGE - 20)
    cold = take_turn(fleet, [11], 3 * PAGE)
    assert (turn.decoder, turn.sent, turn.cached) == (first.decoder, cold.sent, 7 * PAGE)


def test_a_new_router_learns_from_the_replicas_and_keeps_tenants_apart(fleet):
    histories = [[20], [21]]
    firsts = [take_turn(fleet, history, 179) for history in histories]
    with route(*fleet.router_flags, "--api-server-count", 1) as router:
        known = fleet.router.metric
        wait_for(lambda: router.metric("router_cached_pages") == known("router_cached_pages"), "the reports")
        for history, first in zip(histories[::-1], firsts[::-1], strict=True):
            turn = take_turn(fleet, history, 10, router)
            assert (turn.decoder, turn.sent, turn.cached) == (first.decoder, 0, 3 * PAGE)
        stranger = take_turn(fleet, histories[0], 10, router, key="b")
    assert stranger.cached == 0
    assert stranger.sent > 0


@pytest.mark.parametrize("fleet", ["qwen3_moe"], indirect=True)
def test_every_api_counts_the_tokens_that_a_prefiller_had_cached(fleet):
    text = " ".join(map(str, range(1000, 1060)))
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 2}
    apis = {
        COMPLETIONS: ({"prompt": text, "max_tokens": 2}, "prompt_tokens_details"),
        CHAT: (chat, "prompt_tokens_details"),
        "/v1/responses": ({"input": text, "max_output_tokens": 16}, "input_tokens_details"),
        "/v1/messages": (chat | {"model": "m"}, None),
    }

    def cached(server, path):
        body, details = apis[path]
        usage = strict_json(server.fetch(path, body, {"Authorization": f"Bearer {path}"})[1])["usage"]
        return usage[details]["cached_tokens"] if details else usage["cache_read_input_tokens"]

    replicas = ["--prefill", fleet.prefiller.url, "--api-server-count", 1, "--decode"]
    with route(*replicas, fleet.decoders[0].url) as one, route(*replicas, fleet.decoders[1].url) as other:
        for path in apis:
            expected = [cached(fleet.combined, path) for _ in range(2)]
            assert [cached(one, path), cached(other, path)] == expected
            assert expected[1] >= PAGE
        assert other.metric("router_prompt_tokens_cached_total") >= 4 * PAGE


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("qwen3_5", "mtp"),
        pytest.param("qwen3_5", "ngram", marks=pytest.mark.soak),
        pytest.param("deepseek_v3", "mtp", marks=pytest.mark.soak),
    ],
)
def test_continuations_that_compete_for_a_small_cache_change_no_token(tmp_path, family, method):
    model = write_speculator(tmp_path, family).folder
    drafts = json.dumps({"method": method, "num_speculative_tokens": 2})
    tokens_bytes = {"qwen3_5": 2 * 2 * 2 * 256 * 4, "deepseek_v3": 3 * 576 * 4}[family]
    flags = (*FLAGS[:4], "--speculative-config", drafts, "--kv-offloading-size", 0.25, "--max-num-seqs", 6)
    flags += ("--kv-cache-memory-bytes", 12 * PAGE * tokens_bytes, "--max-model-len", 7 * PAGE)

    def converse(server, seed):
        draw, history = random.Random(seed), []
        for _ in range(4):
            # Some turns leave out the end of the last answer.
            history = history[: len(history) - draw.choice([0, 0, 9])]
            history += draw.choices(range(20), k=draw.randint(1, 40) if history else 100)
            history += server.complete(history, max_tokens=30, temperature=0, ignore_eos=True)["token_ids"]
        return history

    with (
        serve(model, *FLAGS) as combined,
        deploy(model, flags, flags) as pair,
        ThreadPoolExecutor(12) as pool,
    ):
        expected, found = (
            [pool.submit(converse, server, seed) for seed in range(6)] for server in (combined, pair.router)
        )
        assert [one.result() for one in found] == [one.result() for one in expected]
        assert pair.router.metric("router_local_prefills_total") >= 9
        assert pair.decoder.metric("kv_offload_load_bytes_total") > 0
