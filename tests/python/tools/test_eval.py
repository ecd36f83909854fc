"""Logits at prompt positions, and `shunter eval`, against transformers."""

import contextlib
import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer, normalizers, processors

from checkpoints import write_checkpoint
from commands import failure, run
from drafting import write_speculator
from parity import random_prompts
from reference import load_reference
from shunter import InvalidInput, _core
from shunter.bench import driver
from shunter.evaluate.compare import Side, compare
from shunter.evaluate.windows import read_sample, shared_windows
from shunter.generation.options import EngineOptions
from shunter.quantize.convert import convert
from shunter.quantize.formats import Format

TEXT = "A shunter sorts wagons in the yard.\nEach goes to its own siding, വിദഗ്ധർ or not.\n" * 2
EXACT = {"device": "cpu", "dtype": "float32", "cpu_threads": 1}


def prompt_logits(engine, prompts, new_tokens=2):
    """The odd-numbered prompts do not ask for any."""
    sampling = _core.SamplingParams()
    sampling.max_tokens = new_tokens
    requests = [_core.Request(prompt, sampling, index % 2 == 0) for index, prompt in enumerate(prompts)]
    answers = driver.complete(engine, requests)
    assert all(len(answer) == new_tokens for answer in answers[1::2])
    for prompt, answer in zip(prompts[::2], answers[::2], strict=True):
        assert [output.token for output in answer[:-new_tokens]] == prompt[1:]
        assert not any(output.logits for output in answer[-new_tokens:])
        rows = bytearray().join(output.logits for output in answer)
        yield prompt, torch.frombuffer(rows, dtype=torch.float32).view(len(prompt) - 1, -1)


def logits_of(model, prompt):
    return model(torch.tensor([prompt])).logits[0, :-1]


def assert_exact_logits(engine, model, prompts, new_tokens=2):
    for prompt, logits in prompt_logits(engine, prompts, new_tokens):
        torch.testing.assert_close(logits, logits_of(model, prompt), atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def reference(random_model):
    return load_reference(random_model)


@pytest.mark.parametrize(
    "options",
    [
        {"max_prompt_logits": 23, "max_num_seqs": 5, "max_num_batched_tokens": 40},
        {
            "max_prompt_logits": 1,
            "data_parallel_size": 2,
            "enable_dbo": True,
            "dbo_decode_token_threshold": 1,
        },
        {"max_prompt_logits": 256, "tensor_parallel_size": 2, "data_parallel_size": 2},
    ],
)
def test_prompt_logits_are_those_of_transformers(random_model, reference, options):
    engine = driver.load(random_model, **EXACT, **options)
    prompts = random_prompts(engine, [70, 9, 2, 30, 41])
    assert_exact_logits(engine, reference, prompts)
    assert_exact_logits(engine, reference, prompts[:1])  # Which the prefix cache holds.


def test_each_position_comes_once_despite_preemption(random_model, reference):
    three_pages = 3 * 64 * 2 * 2 * 128 * 4
    engine = driver.load(random_model, **EXACT, max_prompt_logits=8, kv_cache_memory_bytes=three_pages)
    assert_exact_logits(engine, reference, random_prompts(engine, [2, 60, 60]), new_tokens=12)
    assert engine.stats().preemptions > 0


def test_prompt_logits_go_with_recurrent_state_and_drafts(tmp_path):
    folder = write_speculator(tmp_path, "qwen3_5", linear_num_value_heads=1).folder
    engine = driver.load(folder, **EXACT, max_prompt_logits=50, num_speculative_tokens=2)
    prompts = random_prompts(engine, [5, 9, 70])
    assert_exact_logits(engine, load_reference(folder), [*prompts, prompts[2], prompts[2]], new_tokens=4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("tensor", "data"), [(1, 1), (2, 2)])
def test_prompt_logits_are_close_in_bfloat16(random_model, reference, device, tensor, data):
    sizes = {"max_prompt_logits": 100, "max_num_seqs": 48, "kv_cache_memory_bytes": 1 << 24}
    engine = driver.load(
        random_model, device=device, tensor_parallel_size=tensor, data_parallel_size=data, **sizes
    )
    for prompt, logits in prompt_logits(engine, random_prompts(engine, [102, 9, 33])):
        exact = logits_of(reference, prompt)
        errors = (logits - exact).norm(dim=1) / exact.norm(dim=1)
        assert errors.median() < 0.04
        assert errors.max() < 0.7  # Rounding can change a token's experts. Another position's row is at 1.4.


def test_prompt_logits_need_the_option_and_one_process(random_model):
    with pytest.raises(InvalidInput, match="max_prompt_logits is 0"):
        driver.load(random_model, **EXACT).submit([_core.Request([1, 2], _core.SamplingParams(), True)])
    with pytest.raises(InvalidInput, match="has no role"):
        driver.load(random_model, **EXACT, max_prompt_logits=1, role=_core.Role.decode)


def test_eval_gives_the_figures_of_transformers(random_model, reference, tmp_path):
    convert(str(random_model), tmp_path / "fp8", Format.fp8)
    (text := tmp_path / "text").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    flags = ("--text", text, "--context", 64, "--max-tokens", 150, "--device", "cpu", "--dtype", "float32")
    result = json.loads(run("eval", random_model, tmp_path / "fp8", *flags, "--json").stdout)

    tokens = Tokenizer.from_file(str(random_model / "tokenizer.json")).encode(TEXT).ids
    windows = [tokens[:64], tokens[64:128], tokens[128:150]]
    targets = torch.tensor([token for window in windows for token in window[1:]])
    p, q = (
        torch.cat([logits_of(model, window) for window in windows]).double().log_softmax(1)
        for model in (reference, load_reference(tmp_path / "fp8"))
    )
    divergences = torch.nn.functional.kl_div(q, p, log_target=True, reduction="none").sum(1)
    expected = {
        "tokens": 147,
        "reference_perplexity": torch.nn.functional.nll_loss(p, targets).exp(),
        "candidate_perplexity": torch.nn.functional.nll_loss(q, targets).exp(),
        "kl_divergence": divergences.mean(),
        "kl_divergence_p99": divergences.quantile(0.99, interpolation="higher"),
        "top1_agreement": (p.argmax(1) == q.argmax(1)).double().mean(),
    }
    assert result == pytest.approx({name: float(value) for name, value in expected.items()}, rel=1e-4)

    table = run("eval", random_model, "--quantization", "fp8", "-tp", 2, *flags).stdout
    assert f"KL divergence         {result['kl_divergence']:.5f}" in table


def test_eval_refuses_a_context_that_the_model_lacks(random_model, tmp_path):
    (text := tmp_path / "text").write_text(TEXT)
    flags = ("--text", text, "--max-model-len", 64, "--device", "cpu")
    assert "--context must be less than" in failure("eval", random_model, random_model, *flags)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        ("café au lait".encode("latin-1"), "not UTF-8"),
        ("text".encode("utf-16"), "not UTF-8"),
        ("text".encode("utf-16-le"), "not UTF-8"),
        (None, "cannot be read"),
    ],
)
def test_text_that_cannot_be_used_is_refused(tmp_path, content, reason):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(InvalidInput, match=reason):
        read_sample(tmp_path / "text", 100)


def with_tokenizer(model, folder, change):
    folder.mkdir()
    shutil.copy(model / "config.json", folder)
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    change(tokenizer)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_different_tokenizers_are_refused(random_model, tmp_path):
    larger = with_tokenizer(random_model, tmp_path / "a", lambda t: t.add_tokens(["<tool>"]))
    lower = with_tokenizer(
        random_model, tmp_path / "b", lambda t: setattr(t, "normalizer", normalizers.Lowercase())
    )
    padded = write_checkpoint(tmp_path / "c", "llama", vocab_size=300)
    for other, reason in [(larger, "token 259 is"), (lower, "split the text"), (padded, "vocabulary of 277")]:
        with pytest.raises(InvalidInput, match=reason):
            shared_windows(random_model, other, TEXT, 64, 100)


def test_every_window_starts_with_the_tokenizers_own_token(random_model, tmp_path):
    template = processors.TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", 257)])
    folder = with_tokenizer(random_model, tmp_path / "a", lambda t: setattr(t, "post_processor", template))
    assert shared_windows(folder, folder, "abcde", 3, 100) == [[257, 64, 65], [257, 66, 67], [257, 68]]
    with pytest.raises(InvalidInput, match="nothing to predict"):
        shared_windows(random_model, random_model, "a", 3, 100)


def test_a_model_that_changes_between_its_two_loads_is_named(tmp_path):
    folder = write_checkpoint(tmp_path / "model", "llama")

    @contextlib.contextmanager
    def replacing_the_weights(title):
        yield lambda done, total: None
        if "reference" in title:
            write_checkpoint(folder, "llama", seed=1)

    sides = (Side(role, folder, EngineOptions(device="cpu")) for role in ("reference", "candidate"))
    with pytest.raises(InvalidInput, match="changed while it was being read"):
        compare(*sides, [[1, 2, 3]], replacing_the_weights)
