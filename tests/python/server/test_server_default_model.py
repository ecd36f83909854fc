"""`shunter serve` with no arguments. The first run downloads the model: 2.7 GB."""

import json

import pydantic
import pytest
import torch
import transformers

from serving import deploy, serve
from shunter import LLM, SamplingParams
from shunter.checkpoint.locate import locate
from shunter.cli.serve import DEFAULT_MODEL
from tool_call_texts import WEATHER
from tool_loops import chat_loop, messages_loop, responses_loop

QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
# Without a system message the template writes today's date, and the sampled tokens would change daily.
STORY = [
    {"role": "system", "content": "You are a storyteller."},
    {"role": "user", "content": "Tell me a story about a railway."},
]

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def folder():
    return locate(DEFAULT_MODEL)


@pytest.fixture(scope="module")
def server(folder):
    with serve(None, name=None) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture(scope="module")
def answers(client):
    """One greedy choice and one sampled, whose tokens are less certain and so a harder comparison."""
    request = {"model": DEFAULT_MODEL, "logprobs": True, "extra_body": {"return_token_ids": True}}
    return [
        client.chat.completions.create(**request, messages=QUESTION, temperature=0, max_tokens=40).choices[0],
        client.chat.completions.create(**request, messages=STORY, seed=1, max_tokens=32).choices[0],
    ]


def test_it_answers_a_question(answers):
    assert "Paris" in answers[0].message.content
    assert answers[0].finish_reason == "stop"


def test_it_calls_a_required_tool_and_uses_the_result(client):
    system = "You have tools. To call one, answer only with <|tool_call|> and a JSON list."
    messages = [
        {"role": "system", "content": system},
        {"role": "user", "content": "What is the weather in Oslo?"},
    ]
    request = {"model": DEFAULT_MODEL, "tools": [WEATHER], "temperature": 0, "max_tokens": 60}
    message = (
        client.chat.completions.create(**request, messages=messages, tool_choice="required")
        .choices[0]
        .message
    )
    (call,) = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)["city"]) == ("weather", "Oslo")
    messages += [
        message,
        {
            "role": "tool",
            "tool_call_id": call.id,
            "content": json.dumps({"temperature_celsius": 17, "sky": "rain"}),
        },
    ]
    assert "17" in client.chat.completions.create(**request, messages=messages).choices[0].message.content


def check_tool_loops(server, model, *, stream):
    """The three APIs make the same prompts, so the later loops mostly hit the prefix cache."""
    for loop in (chat_loop, responses_loop, messages_loop):
        calls, answer = loop(server, model, WEATHER["function"], stream=stream)
        assert [(name, arguments["city"]) for name, arguments in calls] == [("weather", "Oslo")], loop
        assert "17" in answer, loop


def test_each_official_client_completes_a_tool_loop(server):
    check_tool_loops(server, DEFAULT_MODEL, stream=False)


def test_each_streams_a_tool_loop_through_a_router(folder):
    flags = ["--max-model-len", 1024]
    with deploy(None, flags, flags) as deployment:
        check_tool_loops(deployment.router, "m", stream=True)


def test_it_fills_in_a_schema(client):
    class Capital(pydantic.BaseModel):
        country: str
        city: str

    request = {"model": DEFAULT_MODEL, "messages": [STORY[0], *QUESTION], "temperature": 0, "max_tokens": 60}
    answer = client.chat.completions.parse(**request, response_format=Capital).choices[0].message.parsed
    assert answer == Capital(country="France", city="Paris")


def test_its_text_is_that_of_transformers(answers, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(STORY, add_generation_prompt=True, return_dict=False)
    assert answers[1].prompt_token_ids == prompt
    for answer in answers:
        text = tokenizer.decode(
            answer.token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        assert answer.message.content == text


@pytest.fixture(scope="module")
def errors(folder):
    """A function that gives how far log-probabilities are from transformers' in float32."""
    # On a busy machine, threads that spin for each other make the reference several times slower.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )

    @torch.no_grad()
    def compare(prompt, output, logprobs):
        logits = reference(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
        return (torch.tensor(logprobs) - logits.log_softmax(-1)[range(len(output)), output]).abs()

    yield compare
    torch.set_num_threads(threads)


def test_its_logprobs_are_close_to_those_of_transformers(answers, errors):
    error = torch.cat(
        [
            errors(answer.prompt_token_ids, answer.token_ids, [e.logprob for e in answer.logprobs.content])
            for answer in answers
        ]
    )
    print(f"log-probability error over {len(error)} tokens: mean {error.mean():.4f}, most {error.max():.4f}")
    # The server rounds activations to bfloat16, which now and then sends a token to another expert.
    assert error.median() < 0.04
    assert error.mean() < 0.1


def test_in_float32_they_are_the_same(folder, errors):
    with LLM(folder, device="cpu", dtype="float32", max_model_len=256) as llm:
        (result,) = llm.chat(STORY, SamplingParams(seed=1, logprobs=0))
    (output,) = result.outputs
    logprobs = [top[token].logprob for token, top in zip(output.token_ids, output.logprobs, strict=True)]
    error = errors(result.prompt_token_ids, output.token_ids, logprobs)
    print(f"log-probability error over {len(error)} tokens: most {error.max():.6f}")
    assert error.max() < 1e-3
