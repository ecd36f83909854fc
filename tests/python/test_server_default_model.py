"""`shunter serve` with no arguments. The first run downloads the model: 2.7 GB."""

import pytest
import torch
import transformers

from serving import serve
from shunter.checkpoint.locate import locate
from shunter.cli.serve import DEFAULT_MODEL

QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def folder():
    return locate(DEFAULT_MODEL)


@pytest.fixture(scope="module")
def answers(folder):
    """One greedy choice and one sampled, whose tokens are less certain and so a harder comparison."""
    request = {"model": DEFAULT_MODEL, "logprobs": True, "extra_body": {"return_token_ids": True}}
    story = [{"role": "user", "content": "Tell me a story about a railway."}]
    with serve(None, name=None) as server, server.client() as client:
        return [
            client.chat.completions.create(
                **request, messages=QUESTION, temperature=0, max_tokens=40
            ).choices[0],
            client.chat.completions.create(**request, messages=story, seed=1, max_tokens=32).choices[0],
        ]


def test_it_answers_a_question(answers):
    assert "Paris" in answers[0].message.content
    assert answers[0].finish_reason == "stop"


def test_its_text_is_that_of_transformers(answers, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    # The template holds today's date, which may have changed since the request.
    assert answers[0].prompt_token_ids[-25:] == prompt[-25:]
    for answer in answers:
        text = tokenizer.decode(
            answer.token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        assert answer.message.content == text


@torch.no_grad()
def test_its_logprobs_are_those_of_transformers(answers, folder):
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    errors = []
    for answer in answers:
        prompt, output = answer.prompt_token_ids, answer.token_ids
        logits = reference(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(output)), output]
        errors.append(torch.tensor([entry.logprob for entry in answer.logprobs.content]) - expected)
    error = torch.cat(errors).abs()
    print(f"log-probability error over {len(error)} tokens: mean {error.mean():.4f}, most {error.max():.4f}")
    # The server rounds activations to bfloat16, which now and then sends a token to another expert.
    assert error.mean() < 0.05
    assert error.max() < 0.5
