"""A conversation on a model with recurrent state resumes near where its turns part, with the same tokens."""

import pytest

from deepseek_v4 import write_v4
from drafting import Speculator, write_speculator
from parity import TOP, Answer, Oracle, assert_exact, generate, random_prompts
from reference import load_reference
from schedules import PAGE
from shunter import _core
from shunter.bench import driver

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SPLIT = {"transport": "local", "enable_peer_memory_handoff": False}


@pytest.fixture(scope="module", params=["qwen3_5_moe", "deepseek_v4"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    if request.param == "deepseek_v4":
        return Speculator(write_v4(folder, drafts=True))
    return write_speculator(folder, request.param)


def assert_right(answers, model, device):
    if device == "cpu":
        assert_exact(answers, load_reference(model.folder))
    else:
        Oracle(model.folder, device).assert_close(answers, "resumed turns")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("drafts", "ranks"), [(0, 1), (3, 2)])
def test_a_turn_resumes_from_the_last_answer_or_prompt(model, drafts, ranks, device):
    engine = model.engine(drafts, device, tensor_parallel_size=ranks)
    *prompts, question = random_prompts(engine, [3 * PAGE + 2, PAGE - 20, PAGE - 7, 9])
    first = generate(engine, prompts, 24)
    turns = [prompts[0][:-4], *(a.prompt + a.tokens for a in first[1:])]
    second = generate(engine, [turn + question for turn in turns], 12)
    assert [answer.outputs[0].cached_tokens for answer in second] == [2 * PAGE, PAGE, PAGE]
    assert_right(first + second, model, device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_decoder_goes_on_from_the_state_that_it_was_handed(model, device):
    prefiller = model.engine(2, device, role=_core.Role.prefill, **SPLIT)
    decoder = model.engine(
        2, device, role=_core.Role.decode, tensor_parallel_size=2 if device == "cpu" else 1, **SPLIT
    )
    prompt, question = random_prompts(decoder, [2 * PAGE + 30, 9])
    decoder.submit([driver.request(prompt, max_tokens=1)])
    prefiller.fill(driver.next_handoff(decoder).order)
    (output,) = driver.next_outputs(decoder)

    turn = [*prompt, output.token, *question]
    request = driver.request(turn, max_tokens=24, seed=0, top_logprobs=TOP)
    request.max_local_prefill_tokens = PAGE
    decoder.submit([request])
    assert decoder.poll_handoffs(0.2) == []
    outputs = []
    while len(outputs) < 24:
        outputs += driver.next_outputs(decoder)
    assert outputs[0].cached_tokens == 2 * PAGE
    assert_right([Answer(turn, outputs)], model, device)
