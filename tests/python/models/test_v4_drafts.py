"""DeepSeek-V4's MTP layer must draft as a PyTorch reference does, and must not change the output."""

import pytest
import torch

from deepseek_v4 import write_v4
from drafting import (
    Speculator,
    assert_drafts_close_in_bfloat16,
    assert_exact_drafts,
    assert_some_accepted_and_some_rejected,
)
from parity import Oracle, assert_same_tokens, generate, random_prompts
from v4_drafting import V4DraftReference, write_v4_speculator

LENGTHS = (1, 58, 122)  # Drafts cross the end of a page, and of a 128:1 entry.


@pytest.fixture(scope="module")
def speculator(tmp_path_factory):
    return write_v4_speculator(tmp_path_factory.mktemp("v4"))


@pytest.fixture(scope="module")
def reference(speculator):
    return V4DraftReference(speculator)


@pytest.fixture(scope="module")
def undrafted(speculator):
    return answers_of(speculator.engine(0))


def answers_of(engine):
    return generate(engine, random_prompts(engine, LENGTHS), 14)


@pytest.mark.parametrize(
    ("drafts", "options"),
    [
        (1, {}),
        (3, {"max_num_batched_tokens": 48}),
        (2, {"tensor_parallel_size": 2}),
        (2, {"tensor_parallel_size": 2, "data_parallel_size": 2}),
    ],
    ids=["whole", "chunked", "2x1", "2x2"],
)
def test_drafts_are_exact_and_change_no_token(speculator, reference, undrafted, drafts, options):
    answers = answers_of(speculator.engine(drafts, **options))
    assert_same_tokens(answers, undrafted)
    assert_exact_drafts(answers, reference)
    assert_some_accepted_and_some_rejected(answers)


def test_drafts_from_fp8_and_fp4_weights_are_exact(tmp_path):
    model = Speculator(write_v4(tmp_path, "fp8", drafts=True))
    engine = model.engine(2)
    assert_exact_drafts(generate(engine, random_prompts(engine, [9, 30]), 6), V4DraftReference(model))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_drafts_in_bfloat16_are_as_close_as_transformers(speculator, device):
    answers = answers_of(speculator.engine(3, device, dtype="bfloat16"))
    assert_some_accepted_and_some_rejected(answers)
    Oracle(speculator.folder, device).assert_close(answers, f"deepseek_v4 with drafts on {device}")
    exact, rounded = (
        V4DraftReference(speculator, dtype, device) for dtype in (torch.float32, torch.bfloat16)
    )
    assert_drafts_close_in_bfloat16(answers, exact, rounded)
