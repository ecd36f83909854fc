"""Tests two layers of the real models at the benchmarked shapes, since small shapes miss the tuned kernels.

The same tests run on the CPU on a small model, with fewer and shorter requests.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from checkpoints import write_checkpoint
from page_faults import planted
from parity import Oracle, generate, random_prompts
from shunter.bench import driver
from shunter.model_info.configs import first_layers
from shunter.model_info.facts import ModelInfo
from shunter.model_info.presets import DEEPSEEK_V3, GRANITE_1B, KIMI_K2, KIMI_K2_5, QWEN3_5_35B, QWEN3_30B


@dataclass(frozen=True)
class Load:
    batch: int
    context: int
    prefill: int


FULL = Load(batch=64, context=1024, prefill=6000)
SMALL = Load(batch=6, context=192, prefill=700)
# These have one dense and one MoE layer. They keep only some experts, so that the two reference copies fit on
# the GPU beside the engine's.
DEEPSEEK = DEEPSEEK_V3 | {"first_k_dense_replace": 1, "n_routed_experts": 32}
KIMI = KIMI_K2 | {"n_routed_experts": 24}
KIMI_INT4 = KIMI_K2_5 | {"n_routed_experts": 24, "vocab_size": 16384}
QWEN3_5 = QWEN3_5_35B | {"num_experts": 64}  # transformers loops over the experts, which is slow.
SUBJECTS = [
    pytest.param(("cuda", DEEPSEEK, "fp8"), id="deepseek-v3-fp8", marks=pytest.mark.gpu),
    pytest.param(("cuda", KIMI, "bf16"), id="kimi-k2-bf16", marks=pytest.mark.gpu),
    pytest.param(("cuda", KIMI_INT4, "int4"), id="kimi-k2.5-int4", marks=pytest.mark.gpu),
    pytest.param(("cuda", QWEN3_5, "fp8"), id="qwen3.5-35b-fp8", marks=pytest.mark.gpu),
    pytest.param(("cuda", QWEN3_30B, "fp8"), id="qwen3-30b-fp8", marks=pytest.mark.gpu),
    pytest.param(("cuda", QWEN3_30B, "bf16"), id="qwen3-30b-bf16", marks=pytest.mark.gpu),
    pytest.param(("cuda", GRANITE_1B, "bf16"), id="granite-1b", marks=pytest.mark.gpu),
    pytest.param(("cpu", QWEN3_30B, "fp8"), id="small-qwen3-fp8"),
    pytest.param(("cpu", GRANITE_1B, "bf16"), id="small-granite"),
]
NARROW = {
    "vocab_size": 500,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
}


@dataclass
class Subject:
    label: str
    folder: Path
    device: str
    fp8: bool
    model: ModelInfo
    load: Load
    oracle: Oracle

    def engine(self, kv_tokens=0, **settings):
        kv_tokens = kv_tokens or 2 * self.load.batch * self.load.context
        return driver.load(
            self.folder,
            device=self.device,
            max_num_seqs=self.load.batch,
            kv_cache_memory_bytes=kv_tokens * self.model.kv_bytes_per_token,
            **settings,
        )

    def assert_close(self, answers, what, prefilled=True):
        fp8_inputs = self.fp8 and prefilled and self.device == "cuda"
        self.oracle.assert_close(answers, f"{self.label} {what}", fp8_inputs)


@pytest.fixture(scope="module", params=SUBJECTS)
def subject(request, tmp_path_factory):
    device, config, storage = request.param
    config = first_layers(config, 2) | (NARROW if device == "cpu" else {})
    family = config["model_type"]
    if family == "granitemoe":
        # With random weights, Granite's own multipliers would make attention and logits nearly uniform.
        config |= {"attention_multiplier": 0.2, "embedding_multiplier": 8.0, "logits_scaling": 1.5}
    folder = write_checkpoint(
        tmp_path_factory.mktemp(family),
        family.replace("kimi_k2", "deepseek_v3").removesuffix("_text"),
        storage=storage,
        spelling="kimi_k25" if storage == "int4" else "publisher",
        device=device,
        **config,
    )
    load = FULL if device == "cuda" else SMALL
    label = f"{family} {storage} {device}"
    subject = Subject(
        label, folder, device, storage == "fp8", ModelInfo.of(folder), load, Oracle(folder, device)
    )
    yield subject
    del subject.oracle
    shutil.rmtree(folder)  # A checkpoint can take gigabytes.
    torch.cuda.empty_cache()


@pytest.fixture(scope="module")
def engine(subject):
    return subject.engine()


def test_decode_of_one_request(subject, engine):
    answers = [
        generate(engine, random_prompts(engine, [subject.load.context], seed), 16)[0] for seed in (1, 2)
    ]
    subject.assert_close(answers, "decode of 1")


def test_decode_after_a_one_token_prompt_keeps_bfloat16_accuracy(subject, engine):
    answers = [generate(engine, random_prompts(engine, [1], seed), 32)[0] for seed in (3, 4)]
    subject.assert_close(answers, "decode alone", prefilled=False)


def test_decode_of_a_full_batch(subject, engine):
    load = subject.load
    prefill_steps = -(-load.batch * load.context // engine.info().max_num_batched_tokens)
    new_tokens = prefill_steps + 16
    before = engine.stats().steps
    answers = generate(engine, random_prompts(engine, [load.context] * load.batch, 5), new_tokens)
    assert engine.stats().steps - before <= new_tokens + prefill_steps + 4, "they did not decode together"
    subject.assert_close(answers, f"decode of {load.batch}")


def test_a_fault_in_one_token_of_each_page_is_caught(subject, engine):
    answers = generate(engine, random_prompts(engine, [subject.load.context] * 16, 10), 4)
    models = subject.oracle.exact, subject.oracle.rounded
    with planted("output", *models), pytest.raises(AssertionError, match="percentile"):
        subject.assert_close(answers, "with a planted fault")


def test_long_prefill(subject, engine):
    answers = generate(engine, random_prompts(engine, [subject.load.prefill], 6), 16)
    subject.assert_close(answers, f"prefill of {subject.load.prefill}")


def test_a_reused_prefix(subject, engine):
    shared, *tails = random_prompts(engine, [subject.load.context, 30, 30, 30, 30], 7)
    generate(engine, [shared + [0] * 16], 1)  # A prompt's snapshot lies at least 16 tokens before its end.
    before = engine.stats().cached_prompt_tokens
    answers = generate(engine, [shared + tail for tail in tails], 8)
    assert engine.stats().cached_prompt_tokens - before == len(tails) * len(shared)
    subject.assert_close(answers, "prefix reuse")


def test_chunking_and_preemption(subject):
    context = subject.load.context
    chunk = context * 2 // 5  # Chunks end inside pages.
    # Four prompts fit, with one page to spare, and each answer needs two more.
    engine = subject.engine(
        kv_tokens=4 * context + 64, max_num_batched_tokens=chunk, max_model_len=2 * context
    )
    generate(engine, random_prompts(engine, [context], 8), 1)
    assert engine.stats().steps >= 3, "the prompt was not chunked"
    answers = generate(engine, random_prompts(engine, [context - 20] * 4, 9), 90)
    assert engine.stats().preemptions > 0
    subject.assert_close(answers, "chunking and preemption")
