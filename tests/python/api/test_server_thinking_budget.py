"""A thinking budget ends reasoning in every API."""

import json

import pytest

from reciter import write_reciter
from serving import CHAT, serve

THOUGHT = "abcé€"  # Each byte is a token.
QUESTION = [{"role": "user", "content": "Rain?"}]
GREEDY = {"temperature": 0, "max_tokens": 30}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    recital = f"<think>{THOUGHT}</think>No"
    model = write_reciter(tmp_path_factory.mktemp("thinker"), recital, ["<think>", "</think>"])
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}{{ '\\n' }}{{ opening or '' }}")
    with serve(model, "--api-server-count", 2) as server:
        yield server


def chat(server, budget, **fields):
    body = GREEDY | {"messages": QUESTION, "thinking_token_budget": budget} | fields
    message = server.post(CHAT, body)["choices"][0]["message"]
    return message.get("reasoning") or "", message["content"]


@pytest.mark.parametrize("opening", ["", "<think>"])
@pytest.mark.parametrize(
    ("budget", "thought"), [(0, ""), (2, "ab"), (8, THOUGHT), (9, THOUGHT), (-1, THOUGHT)]
)
def test_the_answer_follows_as_much_reasoning_as_the_budget_allows(server, opening, budget, thought):
    assert chat(server, budget, chat_template_kwargs={"opening": opening}) == (thought, "No")


def test_an_answer_without_reasoning_is_left_alone(server):
    assert chat(server, 1, chat_template_kwargs={"opening": "a"}) == chat(
        server, None, chat_template_kwargs={"opening": "a"}
    )


def test_it_holds_in_messages_responses_and_completions(server):
    thinking = {"type": "enabled", "budget_tokens": 2}
    thought, text = server.post("/v1/messages", GREEDY | {"messages": QUESTION, "thinking": thinking})[
        "content"
    ]
    assert (thought["thinking"], text["text"]) == ("ab", "No")
    output = server.post("/v1/responses", {"input": "Rain?", "temperature": 0, "thinking_token_budget": 2})[
        "output"
    ]
    assert [item["content"][0]["text"] for item in output] == ["ab", "No"]
    for prompt, text in (("\n", "<think>ab</think>No"), ("\n<think>", "ab</think>No")):
        assert server.complete(prompt, **GREEDY, thinking_token_budget=2)["text"] == text


@pytest.mark.parametrize("temperature", [0, 0.5])
@pytest.mark.parametrize("budget", [2, 4, 6])
def test_a_schema_follows_even_if_the_budget_ends_inside_a_character(server, budget, temperature):
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes"]}}}
    opened = {"chat_template_kwargs": {"opening": "<think>"}, "seed": 1, "temperature": temperature}
    thought, content = chat(server, budget, response_format=schema, **opened)
    assert (len(thought.encode()), json.loads(content)) == ({2: 2, 4: 5, 6: 8}[budget], "yes")


def test_a_ban_of_the_end_tag_is_refused(server):
    body = {"messages": QUESTION, "thinking_token_budget": 2, "allowed_token_ids": [1]}
    status, error = server.refusal(CHAT, body)
    assert (status, "bans it" in error["message"]) == (400, True)
