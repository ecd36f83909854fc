"""Conversations on a KV cache so small that every turn evicts others, with the host tier and without."""

import json
import random
import threading
from contextlib import ExitStack, contextmanager
from functools import cache

import pytest

from checkpoints import FAMILIES, SPARSE_FAMILIES, family_config, write_checkpoint
from deepseek_v4 import V4, write_v4
from page_faults import PAGE
from parity import Oracle, assert_same_tokens, generate, random_prompts
from serving import serve, wait_for
from shunter import LLM, SamplingParams, _core
from shunter.bench import driver
from shunter.bench.engine.offload import Restore
from shunter.bench.report import Machine
from sparse_oracle import SparseOracle

EVERY_FAMILY = [*FAMILIES, *SPARSE_FAMILIES, "deepseek_v4"]
# These let two TP ranks split the families whose test sizes are odd.
EVEN_HEADS = {
    "llama": {"hidden_size": 256, "num_attention_heads": 4},
    "qwen3": {"num_key_value_heads": 2},
    "qwen3_5": {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
# Only the CPU takes these sizes, which make it quick. A family gets those that it has.
NARROW = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size", "head_dim"), 64)
NARROW |= dict.fromkeys(("q_lora_rank", "kv_lora_rank", "o_lora_rank", "shared_expert_intermediate_size"), 32)
NARROW |= dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "linear_key_head_dim"), 16)
NARROW |= {"linear_value_head_dim": 32, "index_head_dim": 32, "index_n_heads": 8}
PAGES = 6  # Of each DP rank. Two conversations start in it, and then one must be preempted.
FIRST_TURNS = (150, 170, 140, 165)
TURNS = 2
ANSWER = 30
TIER = {"kv_offloading_size": 0.5}
MTP = {"num_speculative_tokens": 2, "enable_adaptive_verification": False}
NGRAM = MTP | {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
TWO_BY_TWO = {"tensor_parallel_size": 2, "data_parallel_size": 2}
MICRO_BATCHES = {"enable_dbo": True, "dbo_decode_token_threshold": 1}
# Each is the options of one engine, or of a decoder and then its prefiller.
LAYOUTS = {
    "1x1": [{}],
    "2x2": [TWO_BY_TWO | MICRO_BATCHES],
    "disaggregated": [{}, {"tensor_parallel_size": 2}],
}
CASES = [("1x1", MTP), ("2x2", NGRAM), ("disaggregated", MTP)]
OTHER_CASES = [
    (layout, drafts) for layout in LAYOUTS for drafts in ({}, MTP, NGRAM) if (layout, drafts) not in CASES
]


def narrow_config(family):
    config = V4 if family == "deepseek_v4" else family_config(family, **EVEN_HEADS.get(family, {}))
    return {key: NARROW.get(key, value) for key, value in config.items()}


def load_small(model, **options):
    options |= {"max_num_seqs": 3, "max_num_batched_tokens": 100, "cpu_threads": 1, "max_model_len": 5 * PAGE}
    roomy = 64 << 20
    pages = driver.load(model, kv_cache_memory_bytes=roomy, **options).stats().pages_total
    page_bytes = roomy * options.get("data_parallel_size", 1) // pages
    engine = driver.load(model, kv_cache_memory_bytes=PAGES * page_bytes, **options, **TIER)
    wait_for(
        lambda: engine.stats().offload.pinned_bytes == engine.info().kv_offloading_bytes, "pinned memory"
    )
    return engine


@contextmanager
def deployed(model, layout, **options):
    """Yields the engines. The first takes the requests."""
    if len(LAYOUTS[layout]) == 1:
        yield [load_small(model, **options, **LAYOUTS[layout][0])]
        return
    decoder, prefiller = (
        load_small(model, role=role, transport="local", enable_peer_memory_handoff=False, **options, **own)
        for role, own in zip((_core.Role.decode, _core.Role.prefill), LAYOUTS[layout], strict=True)
    )
    done = threading.Event()

    def forward():
        while not done.is_set():
            for event in decoder.poll_handoffs(0.01):
                prefiller.fill(event.order)

    with ExitStack() as stack:
        router = threading.Thread(target=forward)
        router.start()
        stack.callback(router.join)
        stack.callback(done.set)
        yield [decoder, prefiller]


def converse(engine, seed=0):
    """All conversations take each turn at once. A turn is the last one, its answer, and a few more tokens."""
    source = random.Random(seed)
    prompts = random_prompts(engine, FIRST_TURNS, seed)
    answers = []
    for _ in range(TURNS):
        answers += generate(engine, prompts, ANSWER)
        prompts = [
            answer.prompt + answer.tokens + driver.random_prompt(engine, source.randint(1, 40), source)
            for answer in answers[-len(prompts) :]
        ]
        # With two DP ranks there is room for more, so this makes sure that each turn comes from the host.
        if engine.info().data_parallel_size > 1:
            assert engine.reset_prefix_cache(keeps_host_tier=True)
    return answers


def assert_restored(engines, answers):
    assert all(engine.stats().offload.restored_tokens >= 2 * PAGE for engine in engines)
    assert len(engines) > 1 or engines[0].stats().preemptions > 0
    # So small a cache has two rows for snapshots, and the third of three prompts in a step may get neither.
    assert sum(answer.outputs[0].cached_tokens < PAGE for answer in answers[len(FIRST_TURNS) :]) <= 1


@cache
def without_any_cache(family, seed):
    options = {"device": "cpu", "dtype": "float32", "cpu_threads": 1, "enable_prefix_caching": False}
    return converse(driver.load(narrow_config(family), kv_cache_memory_bytes=64 << 20, **options), seed)


def case_id(value):
    return (
        None if not isinstance(value, dict) else "plain" if not value else "mtp" if value is MTP else "ngram"
    )


@pytest.mark.parametrize(
    ("layout", "drafts", "seed"),
    [
        *((*case, 0) for case in CASES),
        *(
            pytest.param(*case, seed, marks=pytest.mark.soak)
            for case in CASES + OTHER_CASES
            for seed in (1, 2)
        ),
    ],
    ids=case_id,
)
@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_float32_tokens_are_those_without_a_cache(family, layout, drafts, seed):
    with deployed(narrow_config(family), layout, device="cpu", dtype="float32", **drafts) as engines:
        answers = converse(engines[0], seed)
    assert_same_tokens(answers, without_any_cache(family, seed))
    assert_restored(engines, answers)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_the_gpu_is_as_close_as_transformers(tmp_path, family, layout):
    sizes = EVEN_HEADS.get(family, {})
    folder = write_v4(tmp_path) if family == "deepseek_v4" else write_checkpoint(tmp_path, family, **sizes)
    with deployed(folder, layout, device="cuda", **NGRAM) as engines:
        answers = converse(engines[0])
    assert_restored(engines, answers)
    oracle = SparseOracle if family in SPARSE_FAMILIES else Oracle
    oracle(folder, "cuda").assert_close(answers, f"{family} {layout}")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_reset_prefix_cache_forgets_both_tiers_unless_told_to_keep_the_host(random_model, device):
    prompt, one_token = {"prompt_token_ids": list(range(2 * PAGE + 5))}, SamplingParams(max_tokens=1)
    options = TIER if device == "cpu" else {}  # A GPU has a tier by default.
    with LLM(random_model, device=device, kv_cache_memory_bytes=16 << 20, **options) as llm:
        wait_for(lambda: llm.stats().offload.pinned_bytes, "pinned memory")

        def cached():
            return llm.generate(prompt, one_token, use_tqdm=False)[0].num_cached_tokens

        assert [cached(), cached()] == [0, 2 * PAGE]
        assert llm.reset_prefix_cache(reset_connector=False)
        assert cached() == llm.stats().offload.restored_tokens == 2 * PAGE
        assert llm.reset_prefix_cache()
        assert cached() == 0


def test_a_reset_is_refused_while_a_request_runs(endless_model):
    engine = driver.load(endless_model, device="cpu", kv_cache_memory_bytes=16 << 20)
    [request] = engine.submit([driver.request([1, 2, 3])])
    assert not engine.reset_prefix_cache()
    engine.cancel(request)
    assert engine.reset_prefix_cache()


def test_a_server_reports_its_tier_and_says_when_that_is_full(random_model):
    page_bytes = 2 * 2 * PAGE * 128 * 2  # Layers, keys and values, tokens, channels, and BF16.
    flags = ("--kv-cache-memory-bytes", 4 * page_bytes, "--kv-offloading-size", 8 * page_bytes / 2**30)
    with serve(random_model, *flags) as server:

        def cached(first):
            body = {"prompt": [first] * (3 * PAGE + 1), "max_tokens": 1}
            return server.post("/v1/completions", body)["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert [cached(first) for first in (1, 2, 1)] == [0, 0, 3 * PAGE]
        assert "Host tier of up to 0.00 GiB, for 512 tokens" in server.log()
        server.wait_until(
            external_prefix_cache_hits_total=3 * PAGE, kv_offload_load_bytes_total=3 * page_bytes
        )
        assert server.metric("kv_offload_pinned_bytes") == 8 * page_bytes
        assert [cached(first) for first in (3, 4, 5, 6, 2)] == [0] * 5
        assert server.metric("kv_offload_evicted_bytes_total") > 0
        wait_for(lambda: "host tier is full" in server.log(), "the log to say that the tier is full")


def test_the_restore_benchmark_runs_and_passes_its_own_checks():
    result = Restore(10 * PAGE + 5).measure(Machine("cpu", "a CPU", 1e9), narrow_config("qwen3_moe"))
    assert json.loads(result.as_json("restore")).keys() >= {"us", "computed_us", "gb_s"}
