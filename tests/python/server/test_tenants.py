"""No client can learn from the prefix cache what another has sent."""

import json

import pytest
from aiohttp.test_utils import make_mocked_request

from serving import CHAT, COMPLETIONS, deploy, serve
from shunter import LLM, InvalidInput, SamplingParams
from shunter.cli.server_flags import read_cluster_secret
from shunter.http.tenants import cache_salt_for
from shunter.server.serve import ServerOptions, expert_metrics_access

LENGTH, CACHED = 200, 192


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def cached(server, token, headers, **fields):
    status, answer = server.fetch(
        COMPLETIONS, {"prompt": [token] * LENGTH, "max_tokens": 1} | fields, headers
    )
    assert status == 200, answer
    return json.loads(answer)["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_each_credential_and_salt_has_a_cache_of_its_own(random_server):
    clients = [
        ({}, {}),
        (bearer("a"), {}),
        (bearer("b"), {}),
        (bearer("\xff"), {}),
        ({"Authorization": "Basic a"}, {}),
        ({"X-Api-Key": "c"}, {}),
        ({"Api-Key": "d"}, {}),
        (bearer("a") | {"X-Api-Key": "c"}, {}),
        ({}, {"cache_salt": "a"}),
        (bearer("a"), {"cache_salt": "a"}),
        (bearer("a"), {"cache_salt": "ä" * 1024}),
    ]
    for expected in (0, CACHED):
        assert [cached(random_server, 201, headers, **fields) for headers, fields in clients] == [
            expected
        ] * len(clients)
    assert cached(random_server, 201, {"authorization": "bearer  a"}) == CACHED


def test_chats_are_kept_apart_too(random_server):
    def hits(key):
        body = {"messages": [{"role": "user", "content": "tenant " * 30}], "max_tokens": 1}
        return json.loads(random_server.fetch(CHAT, body, bearer(key))[1])["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    assert [hits(key) > 0 for key in "aba"] == [False, False, True]


def test_a_salt_cannot_make_up_for_another_credential():
    assert len({cache_salt_for("ab", "c"), cache_salt_for("a", "bc"), cache_salt_for("abc", None)}) == 3


@pytest.mark.parametrize("salt", ["", "x" * 1025, 5, ["a"]])
def test_a_bad_salt_is_named(random_server, salt):
    status, error = random_server.refusal(COMPLETIONS, {"prompt": [1], "cache_salt": salt})
    assert (status, "cache_salt" in error["message"]) == (400, True)


def test_several_keys_open_a_server_and_each_has_its_cache(random_model):
    keys = {"SHUNTER_API_KEY": "one\r\n two\n"}
    with serve(random_model, "-dp", 2, "--cluster-secret", "hush", env=keys) as server:
        assert [cached(server, 1, bearer(key)) for key in ("one", "two", "one")] == [0, 0, CACHED]
        assert server.refusal(COMPLETIONS, {"prompt": [1]}, bearer("three"))[0] == 401
        for headers, shown in (({}, False), (bearer("one"), False), (bearer("hush"), True)):
            status, metrics = server.fetch("/metrics/experts", None, headers)
            assert (status, b"expert_tokens_total{" in metrics) == (200 if shown else 401, shown)


@pytest.mark.parametrize(("address", "is_open"), [("127.0.0.1", True), ("::1", True), ("0.0.0.0", False)])
def test_beyond_loopback_only_the_operator_sees_the_experts_counts(address, is_open):
    options = ServerOptions(
        served_model_name="m", api_keys=["one"], cluster_secret="hush", shutdown_timeout=0
    )
    sees = expert_metrics_access(address, options)
    scrapes = [
        make_mocked_request("GET", "/metrics", headers) for headers in ({}, bearer("one"), bearer("hush"))
    ]
    assert list(map(sees, scrapes)) == [is_open, is_open, True]


def test_they_stay_apart_through_a_router_and_on_the_prefiller(random_model):
    flags = ("--api-key", "one", "--api-key", "two", "--max-local-prefill-tokens", 0)
    with deploy(random_model, router_flags=flags) as pair:
        forged = bearer("two") | {"Shunter-Tenant": "one"}
        for headers, fields in ((bearer("one"), {}), (forged, {}), (bearer("one"), {"cache_salt": "s"})):
            assert cached(pair.router, 1, headers, **fields) == 0
        assert pair.prefiller.metric("prefix_cache_hits_total") == 0
        assert [cached(pair.router, 1, bearer(key)) for key in ("one", "two")] == [CACHED] * 2
        assert pair.prefiller.metric("prefix_cache_hits_total") == 2 * CACHED


def test_llm_takes_a_salt_with_a_prompt(random_model):
    with LLM(random_model, device="cpu") as llm:

        def hits(salt):
            prompt = {"prompt_token_ids": [1] * LENGTH, "cache_salt": salt}
            return llm.generate(prompt, SamplingParams(max_tokens=1))[0].num_cached_tokens

        assert [hits(salt) for salt in ("a", "b", None, "a")] == [0, 0, 0, CACHED]
        for salt in (5, "x" * 1025):
            with pytest.raises(InvalidInput, match="cache_salt"):
                hits(salt)


@pytest.mark.parametrize("secret", ["hush\udcff", "hush\nhush"])
def test_a_secret_that_cannot_travel_is_refused_and_not_quoted(secret):
    with pytest.raises(InvalidInput, match="one line of text") as refusal:
        read_cluster_secret(secret)
    assert "hush" not in str(refusal.value)
