"""A NaN or an overflow fails the requests that it reaches, and no others."""

import json
import math
import random
import re
from contextlib import closing, contextmanager
from functools import cache

import pytest
import torch

from checkpoints import VOCAB_SIZE, write_checkpoint
from deepseek_v4 import write_v4
from drafting import write_speculator
from serving import COMPLETIONS, deploy, read_events, serve, wait_for
from shunter import LLM, GenerationFailed, InvalidInput, SamplingParams
from shunter.bench import driver
from shunter.evaluate.compare import Side, compare
from shunter.generation.options import EngineOptions
from v4_drafting import write_v4_speculator

FAMILIES = ["qwen3_moe", "deepseek_v3", "qwen3_5_moe"]
TYPES = {"BF16": torch.bfloat16, "F32": torch.float32, "F8_E4M3": torch.float8_e4m3fn, "I64": torch.int64}
POISON = 7  # The token whose embedding is NaN.
CAUSE = "logits are not finite"
SIZES = {"max_num_seqs": 8, "kv_cache_memory_bytes": 32 << 20}
GREEDY = {"max_tokens": 5, "temperature": 0, "logit_bias": {POISON: -100}}

gpu = pytest.mark.gpu
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])


def stored_tensors(folder):
    """Returns memory-mapped views of the files, so that a test can change one weight in place."""
    tensors = {}
    for path in folder.glob("*.safetensors"):
        data = torch.from_file(str(path), shared=True, size=path.stat().st_size, dtype=torch.uint8)
        start = 8 + int(data[:8].view(torch.int64))
        for name, entry in json.loads(data[8:start].numpy().tobytes()).items():
            if name != "__metadata__":
                first, end = entry["data_offsets"]
                tensors[name] = (
                    data[start + first : start + end].view(TYPES[entry["dtype"]]).view(entry["shape"])
                )
    return tensors


@contextmanager
def changed(tensors, change):
    kept = [tensor.clone() for tensor in tensors]
    for tensor in tensors:
        change(tensor)
    try:
        yield
    finally:
        for tensor, values in zip(tensors, kept, strict=True):
            tensor.copy_(values)


def poison(folder):
    next(
        tensor
        for name, tensor in stored_tensors(folder).items()
        if "embed" in name and "visual" not in name and "layers" not in name
    )[POISON, 3] = math.nan
    return folder


def text(length, seed):
    return random.Random(seed).choices(range(POISON + 1, VOCAB_SIZE), k=length)


def run(engine, prompts, **settings):
    answers = {
        number: [] for number in engine.submit([driver.request(p, **GREEDY | settings) for p in prompts])
    }
    while not all(answer and answer[-1].finish for answer in answers.values()):
        outputs = engine.poll(60)
        assert outputs
        for output in outputs:
            answers[output.request].append(output)
    return list(answers.values())


def has_failed(answer):
    return [(output.finish, CAUSE in output.error) for output in answer] == [("error", True)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(
        lambda family, storage: write_checkpoint(tmp_path_factory.mktemp(family), family, storage=storage)
    )


@every_device
@pytest.mark.parametrize(("storage", "cache_type"), [("bf16", "auto"), ("bf16", "fp8"), ("fp8", "fp8")])
@pytest.mark.parametrize("family", FAMILIES)
def test_one_nan_in_any_weight_is_refused_or_fails_the_request(folder, family, storage, cache_type, device):
    model = folder(family, storage)
    # A weight gets its NaN in every layer and expert at once, since a token uses only some experts.
    kinds = {}
    for name, tensor in stored_tensors(model).items():
        if "visual" not in name and "embed_tokens" not in name:
            kinds.setdefault(re.sub(r"\d+", r"\\d+", name), []).append(tensor)
    if cache_type == "fp8":  # The case with an unquantised cache covers the other weights.
        narrowed = storage == "fp8"
        kinds = {
            kind: like
            for kind, like in kinds.items()
            if (like[0].itemsize == 1 if narrowed else "self_attn" in kind)
        }
    assert_each_nan_is_caught(model, kinds, device, cache_type)


@every_device
def test_one_nan_in_hyper_connections_or_clamped_experts_fails_the_request(tmp_path, device):
    kinds = {}
    for name, tensor in stored_tensors(write_v4(tmp_path)).items():
        if re.search(r"hc_|ffn", name) and tensor.is_floating_point():
            kinds.setdefault(re.sub(r"\.\d+", r".\\d+", name), []).append(tensor)
    assert_each_nan_is_caught(tmp_path, kinds, device, "auto")


@every_device
def test_one_nan_in_an_indexer_fails_the_request(folder, device):
    model = folder("glm_moe_dsa", "bf16")
    kinds = {}
    for name, tensor in stored_tensors(model).items():
        if ".indexer." in name:
            kinds.setdefault(re.sub(r"\d+", r"\\d+", name), []).append(tensor)
    assert_each_nan_is_caught(model, kinds, device, "auto")


def assert_each_nan_is_caught(model, kinds, device, cache_type):
    assert len(kinds) > 4

    def plant(tensor):
        for matrix in tensor if tensor.dim() == 3 and tensor.shape[1] > 1 else [tensor]:
            matrix.view(-1)[-1:] = torch.tensor([math.nan]).to(tensor.dtype)

    def is_caught(kind):
        try:
            engine = driver.load(
                model, device=device, kv_cache_dtype=cache_type, **SIZES | {"max_num_seqs": 1}
            )
        except InvalidInput as refusal:
            return bool(re.search(f"{kind} has NaN", str(refusal)))
        with closing(engine):
            # Each of these lengths runs different kernels.
            return all(has_failed(run(engine, [text(length, 0)])[0]) for length in (1, 9, 70))

    missed = []
    for kind, tensors in kinds.items():
        with changed(tensors, plant):
            missed += [] if is_caught(kind) else [kind]
    assert missed == []


@every_device
@pytest.mark.parametrize(
    ("family", "weight", "factor", "cache_type"),
    [
        ("qwen3_moe", "0.self_attn.o_proj", 1e30, "auto"),  # Only a norm's sum of squares overflows.
        ("qwen3_moe", "1.mlp.experts", 1e10, "auto"),  # Only the final norm's sum of squares overflows.
        ("qwen3_moe", "0.self_attn.k_proj", 1e30, "fp8"),
        ("qwen3_moe", "0.self_attn.v_proj", 3e38, "fp8"),
        ("deepseek_v3", "0.self_attn.kv_a_proj", 1e30, "fp8"),
        ("qwen3_5_moe", "0.linear_attn.in_proj_qkv", 1e30, "auto"),
    ],
)
def test_an_overflow_fails_the_request(folder, family, weight, factor, cache_type, device):
    model = folder(family, "bf16")
    tensors = [tensor for name, tensor in stored_tensors(model).items() if weight in name]
    with changed(tensors, lambda tensor: tensor.mul_(factor)):
        assert all(tensor.isfinite().all() for tensor in tensors)
        for ranks in (1, 2):
            with closing(
                driver.load(
                    model, device=device, kv_cache_dtype=cache_type, tensor_parallel_size=ranks, **SIZES
                )
            ) as engine:
                assert all(has_failed(run(engine, [text(length, 0)])[0]) for length in (1, 70))


FP8_CACHE, TP2, DP2 = {"kv_cache_dtype": "fp8"}, {"tensor_parallel_size": 2}, {"data_parallel_size": 2}
CHUNKS, DRAFTS = {"max_num_batched_tokens": 100}, {"num_speculative_tokens": 2}
LAYOUTS = [
    ("qwen3_moe", {}),
    ("qwen3_moe", FP8_CACHE | CHUNKS | DP2 | {"quantization": "fp8"}),
    ("qwen3_moe", FP8_CACHE | {"quantization": "mxfp4"}),
    ("deepseek_v3", FP8_CACHE | DRAFTS | TP2),
    ("deepseek_v3", DP2 | {"quantization": "nvfp4"}),
    ("deepseek_v4", DRAFTS | TP2),
    ("qwen3_5_moe", DRAFTS | {"quantization": "mxfp8"}),
    ("qwen3_5_moe", FP8_CACHE | CHUNKS | {"quantization": "fp8"}),
]


@pytest.mark.parametrize(
    ("device", "kernels"),
    [
        ("cpu", "native"),
        pytest.param("cuda", "native", marks=gpu),
        pytest.param("cuda", "blackwell", marks=gpu),
    ],
)
@pytest.mark.parametrize(("family", "options"), LAYOUTS)
def test_a_request_fails_alone_and_leaves_nothing_behind(
    tmp_path, monkeypatch, family, options, device, kernels
):
    monkeypatch.setenv("SHUNTER_KERNELS", kernels)
    is_v4 = family == "deepseek_v4"
    model = (write_v4_speculator(tmp_path) if is_v4 else write_speculator(tmp_path, family)).folder
    settings = {"device": device, "dtype": "float32" if device == "cpu" else "auto"} | SIZES | options
    shared = text(140, 1)
    good = [text(3, 2), shared + text(30, 3), text(70, 4), shared[:130], text(1, 5)]
    bad = [[*shared, POISON, *text(80, 6)], [*text(5, 7), POISON, *text(150, 8)], [POISON]]
    with closing(driver.load(model, **settings)) as engine:
        expected = run(engine, good)

    def assert_right(answers):
        assert [answer[-1].finish for answer in answers] == ["length"] * len(good)
        gaps = sorted(
            abs(one[0].logprob - other[0].logprob) for one, other in zip(answers, expected, strict=True)
        )
        assert gaps[-2] < (0.02 if device == "cpu" else 0.3)  # Rounding can change one prompt's experts.

    with closing(driver.load(poison(model), **settings)) as engine:
        answers = run(engine, [bad[0], *good[:2], bad[1], good[2], bad[2], *good[3:]])
        assert all(has_failed(answers.pop(place)) for place in (5, 3, 0))
        assert_right(answers)
        assert_right(run(engine, good))  # These reuse the failed requests' slots and pages.
        lone, poisoned = run(engine, [good[-1], bad[-1]], top_k=5, temperature=1)
        assert (lone[-1].finish, has_failed(poisoned)) == ("length", True)

        fresh = text(200, 9)
        assert has_failed(run(engine, [[*fresh, POISON]])[0])
        (answer,) = run(engine, [fresh])
        assert (answer[0].cached_tokens, answer[-1].finish) == (0, "length")


@pytest.fixture(scope="module")
def poisoned_model(tmp_path_factory):
    return poison(write_checkpoint(tmp_path_factory.mktemp("poisoned"), "qwen3_moe"))


def test_llm_raises_and_keeps_the_other_answers(poisoned_model):
    with LLM(poisoned_model, device="cpu", dtype="float32") as llm:
        (expected,) = llm.generate(text(9, 0), SamplingParams(**GREEDY))
        with pytest.raises(
            GenerationFailed, match=f"1 of 2 prompts failed, the first at index 0.*{CAUSE}"
        ) as caught:
            llm.generate([[9, POISON, 9], text(9, 0)], SamplingParams(**GREEDY))
    assert caught.value.results[0] is None
    assert caught.value.results[1].outputs[0].token_ids == expected.outputs[0].token_ids


@pytest.mark.parametrize("role", ["reference", "candidate"])
def test_eval_reports_no_figure_for_a_text_that_a_model_failed_on(folder, poisoned_model, role):
    folders = dict.fromkeys(("reference", "candidate"), folder("qwen3_moe", "bf16")) | {role: poisoned_model}
    sides = (Side(*side, EngineOptions(device="cpu", **SIZES)) for side in folders.items())
    with pytest.raises(InvalidInput, match=f"the {role}, .*{CAUSE}"):
        compare(*sides, [text(9, 0), [9, POISON, 9], text(9, 1)])


def assert_fails_alone(front):
    shared = text(150, 0)
    # These requests fail in an early chunk, the last chunk, the last token, decoding and prompt scoring.
    for body in (
        {"prompt": [*shared[:70], POISON, *shared]},
        {"prompt": [*shared[:20], POISON, 9]},
        {"prompt": [*shared, POISON]},
        {"prompt": [9, 9], "logit_bias": {POISON: 100}},
        {"prompt": [9, POISON, 9], "echo": True, "logprobs": 1, "max_tokens": 0},
    ):
        status, error = front.refusal(COMPLETIONS, body)
        assert (status, error["code"], CAUSE in error["message"]) == (500, "request_failed", True), body
    body = {"prompt": [9, 9], "logit_bias": {POISON: 100}, "stream": True}
    with closing(front.begin(COMPLETIONS, body)) as connection:
        response = connection.getresponse()  # A router can send an error status until the first token.
        *_, last = read_events(response) if response.status == 200 else [json.load(response)]
    assert CAUSE in last["error"]["message"]
    assert front.complete(shared, **GREEDY, ignore_eos=True)["finish_reason"] == "length"
    assert front.fetch("/health")[0] == 200


def test_a_server_answers_500_and_keeps_serving(poisoned_model):
    with serve(poisoned_model) as server:
        assert_fails_alone(server)
        assert re.search(r'finished_reason="error".* 6\.0', server.fetch("/metrics")[1].decode())
        wait_for(lambda: CAUSE in server.log(), "the log line")


@every_device
def test_a_router_answers_500_and_does_not_retry(poisoned_model, device):
    flags = ("--kv-cache-dtype", "fp8", "--kv-cache-memory-bytes", 32 << 20, "--max-num-seqs", 8)
    with deploy(poisoned_model, (*flags, "--max-num-batched-tokens", 100, "-tp", 2), flags, device) as pair:
        assert_fails_alone(pair.router)
        assert pair.router.metric("router_retries_total") == 0
        assert pair.prefiller.metric("handoff_failures_total") == 2
        wait_for(lambda: CAUSE in pair.prefiller.log(), "the log line")
        pair.prefiller.wait_until_idle()
        pair.decoder.wait_until_idle()
