"""The Responses adapter on scripted tokens. OpenAI's own types check every reply and event."""

import json
import re

import openai
import pytest
from hypothesis import given, settings, strategies
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import Response, ResponseStreamEvent

import agent_replies as scripted
from agent_replies import CITY, call, named_events, validated
from shunter.api.chat.request import ChatRequest
from shunter.api.neutral.events import Reasoning
from shunter.api.neutral.request import NamedTool
from shunter.api.responses import API
from shunter.api.responses.request import ResponsesRequest
from shunter.http.errors import ApiError

ROUTE = ResponsesRequest.parse
WEATHER = {"type": "function", "name": "weather", "description": "Rain or sun.", "parameters": CITY}
PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch"'},
}
FILES = {
    "type": "namespace",
    "name": "mcp__files",
    "description": "The user's files.",
    "tools": [{"type": "function", "name": "read"}, {"type": "custom", "name": "write"}],
}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": CITY}
BODY = {"input": "Rain?", "tools": [WEATHER, PATCH, FILES, SEARCH]}
NAMES = ["weather", "apply_patch", "mcp__files__read", "mcp__files__write", "tool_search"]


def respond(tokens, body=BODY, cuts=(), **ending):
    """The whole response, having checked that a stream builds the same one."""
    response = scripted.whole(ROUTE, body, tokens, **ending)
    validated(Response, response)
    data = scripted.streamed(ROUTE, body, tokens, **ending)
    assert scripted.streamed(ROUTE, body, tokens, cuts=cuts, **ending) == data
    events = named_events(data)
    state = ResponseStreamState(input_tools=openai.omit, text_format=openai.omit)
    for event in events:
        state.handle_event(validated(ResponseStreamEvent, event))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[-1]["type"], events[-1]["response"]) == (f"response.{response['status']}", response)
    assert [it["item"] for it in events if it["type"] == "response.output_item.done"] == response["output"]
    for index, item in enumerate(response["output"]):
        own = [event for event in events if event.get("output_index") == index]
        assert (own[0]["type"], own[0]["item"]["status"]) == ("response.output_item.added", "in_progress")
        assert {event.get("item_id") or event["item"]["id"] for event in own} == {item["id"]}
        if item["type"] != "tool_search_call":
            text = (
                item["content"][0]["text"] if "content" in item else item.get("input", item.get("arguments"))
            )
            assert "".join(event.get("delta", "") for event in own) == text
    return response


def functions(body):
    return {tool["function"]["name"]: tool["function"] for tool in scripted.conversation(ROUTE, body).tools}


@settings(max_examples=40)
@given(
    scripted.outputs([*NAMES, "unknown"]), strategies.sets(strategies.integers(0, 9)), strategies.booleans()
)
def test_any_output_is_the_same_whole_or_streamed_in_any_batches(tokens, cuts, at_limit):
    response = respond(tokens, cuts=cuts, finish="length" if at_limit else "stop")
    assert response["status"] == ("incomplete" if at_limit else "completed")
    for kind, name in ((str, "message"), (Reasoning, "reasoning")):
        texts = [item["content"][0]["text"] for item in response["output"] if item["type"] == name]
        assert "".join(texts) == scripted.joined(tokens, kind)
    ids = [item[key] for item in response["output"] for key in ("id", "call_id") if key in item]
    assert len(set(ids)) == len(ids)


def test_items_come_in_the_models_order_with_usage():
    response = respond(
        [Reasoning("H"), Reasoning("m."), "", "I look.", call("weather", {"city": "Oslo"}), "So."]
    )
    assert [item["type"] for item in response["output"]] == [
        "reasoning",
        "message",
        "function_call",
        "message",
    ]
    assert response["output"][2]["arguments"] == '{"city": "Oslo"}'
    assert response["usage"] == {
        "input_tokens": 100,
        "input_tokens_details": {"cached_tokens": 64, "cache_write_tokens": 0},
        "output_tokens": 7,
        "output_tokens_details": {"reasoning_tokens": 2},
        "total_tokens": 107,
    }
    assert (response["id"], response["created_at"]) == ("resp_" + "ab" * 16, 1700000000)


def test_each_kind_of_tool_is_offered_as_a_function_and_called_as_itself():
    offered = functions(BODY)
    assert list(offered) == NAMES
    assert (
        'start: "*** Begin Patch"'
        in offered["apply_patch"]["parameters"]["properties"]["input"]["description"]
    )
    assert [offered[name].get("description") for name in NAMES[2:4]] == ["The user's files.", None]
    output = respond([call(name, {"input": "a\nb"}) for name in NAMES[1:]])["output"]
    assert [
        (it["type"], it.get("namespace"), it.get("name"), it.get("input", it.get("arguments")))
        for it in output
    ] == [
        ("custom_tool_call", None, "apply_patch", "a\nb"),
        ("function_call", "mcp__files", "read", '{"input": "a\\nb"}'),
        ("custom_tool_call", "mcp__files", "write", "a\nb"),
        ("tool_search_call", None, None, {"input": "a\nb"}),
    ]
    (turn,) = scripted.turns(ROUTE, BODY | {"input": output})
    assert [it["function"] for it in turn["tool_calls"]] == [
        {"name": name, "arguments": {"input": "a\nb"}} for name in NAMES[1:]
    ]


def test_a_custom_tools_regex_is_enforced_and_other_arguments_stay_as_written():
    digits = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "1|2"}}
    function = functions(BODY | {"tools": [digits]})["apply_patch"]
    assert (function["strict"], function["parameters"]["properties"]["input"]["pattern"]) == (
        True,
        "^(?:1|2)$",
    )
    assert respond([call("apply_patch", {"input": 3})])["output"][0]["input"] == '{"input": 3}'


def test_a_custom_tools_lark_grammar_is_enforced():
    function = functions(BODY)["apply_patch"]
    pattern = function["parameters"]["properties"]["input"]["pattern"]
    assert function["strict"]
    assert [bool(re.search(pattern, text)) for text in ("*** Begin Patch", "*** Begin Patch!")] == [
        True,
        False,
    ]


def test_a_stream_that_would_be_silent_says_that_it_is_in_progress():
    tokens = [*[""] * 600, call("weather", {"city": "Oslo"})]
    assert len(respond(tokens, cuts=(7, 256, 300))["output"]) == 1
    assert scripted.streamed(ROUTE, BODY, tokens).count(b"event: response.in_progress") == 3


def test_reasoning_may_be_left_out():
    response = respond([Reasoning("Hm."), "So."], BODY | {"include_reasoning": False})
    assert [item["type"] for item in response["output"]] == ["message"]
    assert response["usage"]["output_tokens_details"] == {"reasoning_tokens": 1}


def test_a_deferred_tool_is_offered_once_a_search_has_found_it():
    deferred = WEATHER | {"defer_loading": True}
    assert list(functions(BODY | {"tools": [deferred, SEARCH]})) == ["tool_search"]
    assert list(functions(BODY | {"tools": [deferred, {"type": "tool_search"}]})) == ["weather"]
    found = {"type": "tool_search_output", "call_id": "c", "tools": [deferred]}
    added = {"type": "additional_tools", "role": "developer", "tools": [PATCH]}
    body = {"tools": [deferred, SEARCH], "input": [added, found]}
    assert list(functions(body)) == ["tool_search", "apply_patch", "weather"]
    assert respond([call("apply_patch", {"input": "a"})], body)["output"][0]["type"] == "custom_tool_call"


@pytest.mark.parametrize("finish", ["length", "stop"])
@pytest.mark.parametrize("name", ["weather", "apply_patch", "tool_search"])
def test_an_unfinished_call_makes_the_response_incomplete(name, finish):
    response = respond(["So.", *call(name, {"input": "rm -r build/cache"})[:2]], finish=finish)
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]
    assert (response["status"], response["incomplete_details"]) == (
        "incomplete",
        {"reason": "max_output_tokens"},
    )
    assert not response["output"][1].get("input")


def test_a_turn_sent_back_gives_the_prompt_of_a_chat_completion():
    output = respond([Reasoning("Hm."), "I look.", call("weather", {"city": "Oslo"})])["output"]
    call_id = output[-1]["call_id"]
    result = {
        "type": "function_call_output",
        "call_id": call_id,
        "output": [{"type": "input_text", "text": "Sun"}],
    }
    question = {"role": "user", "content": [{"type": "input_text", "text": "Rain?"}]}
    body = {"instructions": "Be brief.", "input": [question, *output, result], "tools": [WEATHER]}
    calls = [{"id": call_id, "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": "I look.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": call_id, "content": "Sun"},
    ]
    assert scripted.turns(ROUTE, body) == scripted.turns(ChatRequest.parse, {"messages": messages})
    assert functions(body) == {
        "weather": {"name": "weather", "description": "Rain or sun.", "parameters": CITY}
    }


def test_reasoning_returns_from_any_of_its_fields():
    def recalled(**item):
        items = [{"type": "reasoning"} | item, {"role": "assistant", "content": "So."}]
        return scripted.turns(ROUTE, {"input": items})[0].get("reasoning_content")

    (item,) = respond([Reasoning("Hé.")], BODY | {"include": ["reasoning.encrypted_content"]})["output"]
    assert recalled(encrypted_content=item["encrypted_content"], content=None, summary=[]) == "Hé."
    assert recalled(summary=[{"type": "summary_text", "text": "In short."}]) == "In short."
    assert recalled(encrypted_content="gAAAAAB-é") is None


def test_what_codex_sends_works_without_its_web_search(caplog):
    body = {
        "instructions": "You are a coding agent.",
        "input": [
            {
                "type": "message",
                "role": "developer",
                "content": [{"type": "input_text", "text": "Ask first."}],
            },
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Fix it."}]},
        ],
        "tools": [
            WEATHER | {"strict": False},
            {"type": "web_search", "external_web_access": False},
            {"type": "image_generation", "output_format": "png"},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "high", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "text": {"verbosity": "low"},
    }
    assert [tool["type"] for tool in respond(["Done."], body)["tools"]] == ["function"]
    assert caplog.text.count("hosted tool web_search") == 1
    chat = scripted.conversation(ROUTE, body)
    assert (chat.reasoning_effort, chat.parallel_tool_calls) == ("high", False)
    assert chat.template_variables == {"verbosity": "low"}


@pytest.mark.parametrize(
    ("choice", "offered", "expected"),
    [
        ("none", 0, "auto"),
        ("required", 5, "required"),
        ({"type": "custom", "name": "apply_patch"}, 5, NamedTool("apply_patch")),
        ({"type": "function", "name": "read", "namespace": "mcp__files"}, 5, NamedTool("mcp__files__read")),
        ({"type": "allowed_tools", "mode": "required", "tools": [WEATHER]}, 1, "required"),
    ],
)
def test_tool_choice(choice, offered, expected):
    chat = scripted.conversation(ROUTE, BODY | {"tool_choice": choice})
    assert (len(chat.tools), chat.tool_choice) == (offered, expected)
    respond(["So."], BODY | {"tool_choice": choice})


def test_schemas_and_sampling_reach_the_request():
    text = {"format": {"type": "json_schema", "name": "City", "schema": CITY, "strict": True}}
    body = BODY | {"text": text, "max_output_tokens": 9, "top_k": 3, "seed": 4, "priority": -2, "store": True}
    request = scripted.parse(ROUTE, body).to_request()
    sampling = request.sampling
    assert (request.schema, request.priority) == (CITY, -2)
    assert (sampling.max_tokens, sampling.top_k, sampling.seed) == (9, 3, 4)
    response = respond(["{}"], body)
    assert (response["text"]["format"], response["store"]) == (text["format"], False)
    plain = scripted.parse(ROUTE, {"input": "", "text": {"format": {"type": "json_object"}}}).to_request()
    assert (plain.schema, plain.sampling.max_tokens) == ({"type": "object"}, None)


@pytest.mark.parametrize(("status", "continued"), [("incomplete", True), ("completed", False), (None, False)])
def test_only_an_unfinished_last_message_is_continued(status, continued):
    items = [{"role": "assistant", "content": "Once", "status": status}]
    assert scripted.conversation(ROUTE, {"input": items}).continue_final_message == continued


def test_logprobs_cover_the_text_and_not_the_reasoning():
    body, tokens = (
        {"input": "Hi", "include": ["message.output_text.logprobs"]},
        [Reasoning("Hm"), "", "é", "."],
    )
    part = validated(Response, scripted.whole(ROUTE, body, tokens)).output[1].content[0]
    events = [
        validated(ResponseStreamEvent, it) for it in named_events(scripted.streamed(ROUTE, body, tokens))
    ]
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    for logprobs in (part.logprobs, [entry for delta in deltas for entry in delta.logprobs]):
        assert [(it.token, it.logprob) for it in logprobs] == [(f"token_id:{i}", -0.5) for i in (1, 2, 3)]
        assert logprobs[0].top_logprobs[0].logprob == -0.25


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stateless"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "stateless"),
        ({"background": True}, "background", "stateless"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "stateless"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input", "stateless"),
        ({"input": [{"id": "msg_1"}]}, "input", "stateless"),
        ({"input": []}, "input", "empty"),
        ({"input": [{"role": "user"}]}, "input", "role and content"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input", "only text"),
        (
            {"input": [{"type": "function_call_output", "output": [{"type": "input_file"}]}]},
            "input",
            "only text",
        ),
        ({"input": [{"type": "function_call"}]}, "input", "needs a name"),
        ({"input": [{"type": "web_search_call", "id": "ws"}]}, "input", "'web_search_call'"),
        ({"tools": [{"type": "web_search"}]}, "tools", "'web_search'"),
        ({"tools": [WEATHER, {"type": "web_search"}]}, "tools", "'web_search'"),
        ({"tools": [WEATHER, {"type": "image_generation"}]}, "tools", "'image_generation'"),
        ({"tools": [{"type": "web_search", "external_web_access": True}]}, "tools", "'web_search'"),
        (
            {"tools": [PATCH | {"format": {"type": "grammar", "definition": "start: start"}}]},
            "tools",
            "recursive",
        ),
        ({"tools": [WEATHER, {"type": "mcp"}]}, "tools", "'mcp'"),
        ({"tools": [FILES | {"tools": [FILES]}]}, "tools", "'namespace'"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools", "needs a name"),
        ({"tools": [{"name": "f"}]}, "tools", "malformed"),
        ({"tools": [WEATHER, PATCH | {"name": "weather"}]}, "tools", "two tools"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "'web_search'"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice", "not in tools"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "lacks its schema"),
        ({"context_management": [{"type": "compaction"}]}, "context_management", "not supported"),
        ({"response_format": {"type": "json_object"}}, "response_format", "not supported"),
        ({"input": [{}]}, "input", "role and content"),
        ({"prompt_logprobs": 0}, "prompt_logprobs", "not supported"),
        ({"n": 2}, "n", "one choice"),
    ],
)
def test_what_cannot_be_honoured_is_refused(fields, param, cause):
    error = scripted.refusal(ROUTE, BODY | fields)
    assert (error.status, error.param) == (400, param)
    assert cause in error.message


def test_a_streams_error_is_an_event_at_which_the_client_raises():
    ending = API.errors.event(ApiError(503, "gone", code="shutting_down"))
    assert validated(ResponseStreamEvent, *named_events(ending)).code == "shutting_down"
    reply, deltas = scripted.script(ROUTE, BODY | {"stream": True}, ["So"])
    with scripted.client_of(openai.OpenAI, reply.events(deltas[:1]) + ending) as client:
        events = client.responses.create(model="m", input="Rain?", stream=True)
        with pytest.raises(openai.APIError, match="gone"):
            list(events)


def test_arguments_with_line_breaks_stay_in_one_event():
    assert respond([call("tool_search", json.dumps({"city": "a\nb"}, indent=1))])["output"][0][
        "arguments"
    ] == {"city": "a\nb"}
