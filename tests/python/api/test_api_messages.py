"""The Messages adapter on scripted tokens. Anthropic's own types check every reply and event."""

import anthropic
import pytest
from anthropic.lib.streaming._messages import accumulate_event
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from hypothesis import given, settings, strategies

import agent_replies as scripted
from agent_replies import CITY, call, named_events, validated
from serving import strict_json
from shunter.api.chat.request import ChatRequest
from shunter.api.messages import API
from shunter.api.messages.request import MessagesRequest
from shunter.api.neutral.events import Reasoning
from shunter.api.neutral.request import NamedTool
from shunter.http.errors import ApiError, context_overflow
from shunter.text.context_overflow import ContextOverflow

ROUTE = MessagesRequest.parse
WEATHER = {"name": "weather", "description": "Rain or sun.", "input_schema": CITY}
QUESTION = {"role": "user", "content": "Rain?"}
BODY = {"max_tokens": 50, "messages": [QUESTION], "tools": [WEATHER]}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
FORMAT = {"type": "json_schema", "schema": CITY}


def text(words, **fields):
    return {"type": "text", "text": words} | fields


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def result(content, **fields):
    return {"type": "tool_result", "tool_use_id": "t", "content": content} | fields


def answer(tokens, body=BODY, cuts=(), **ending):
    """The whole message, having checked that the client builds the same one from a stream."""
    message = scripted.whole(ROUTE, body, tokens, **ending)
    data = scripted.streamed(ROUTE, body, tokens, **ending)
    assert scripted.streamed(ROUTE, body, tokens, cuts=cuts, **ending) == data
    events, built, buffers = named_events(data), None, {}
    for event in events:
        typed = validated(RawMessageStreamEvent, event)
        built = accumulate_event(event=typed, current_snapshot=built, json_bufs=buffers)
    assert built.to_dict(exclude_none=True) == validated(Message, message).to_dict(exclude_none=True)
    edges = [(it["type"], it.get("index")) for it in events if it["type"] != "content_block_delta"]
    blocks = [(f"content_block_{edge}", i) for i in range(len(built.content)) for edge in ("start", "stop")]
    assert edges == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    return message


def contents(**fields):
    return [(turn["role"], turn["content"]) for turn in scripted.turns(ROUTE, BODY | fields)]


@settings(max_examples=40)
@given(scripted.outputs(["weather", "unknown"]), strategies.sets(strategies.integers(0, 9)))
def test_any_output_is_the_same_whole_or_streamed_in_any_batches(tokens, cuts):
    message = answer(tokens, cuts=cuts)
    for kind, field in ((str, "text"), (Reasoning, "thinking")):
        assert "".join(block.get(field, "") for block in message["content"]) == scripted.joined(tokens, kind)
    ids = [block["id"] for block in message["content"] if block["type"] == "tool_use"]
    assert len(set(ids)) == len(ids)
    assert all(map(str.isidentifier, ids))
    assert message["stop_reason"] == ("tool_use" if ids else "end_turn")


def test_blocks_come_in_the_models_order_with_usage():
    message = answer(
        [Reasoning("H"), Reasoning("m."), "I look.", call("weather", '{\n"city": "Oslo"\n}'), "So."]
    )
    assert [block["type"] for block in message["content"]] == ["thinking", "text", "tool_use", "text"]
    assert (bool(message["content"][0]["signature"]), message["content"][2]["input"]) == (
        True,
        {"city": "Oslo"},
    )
    assert message["usage"] == {
        "input_tokens": 36,
        "cache_read_input_tokens": 64,
        "cache_creation_input_tokens": 0,
        "output_tokens": 6,
        "output_tokens_details": {"thinking_tokens": 2},
    }


@pytest.mark.parametrize(
    ("fields", "tokens", "ending", "expected"),
    [
        ({"stop_sequences": ["END"]}, ["a"], {"stop_reason": "END"}, ("stop_sequence", "END")),
        ({}, ["a"], {"stop_reason": "the checkpoint's"}, ("end_turn", None)),
        ({"max_tokens": 2}, ["a"], {"finish": "length"}, ("max_tokens", None)),
        ({"max_tokens": 3}, ["a", "b"], {"finish": "length"}, ("max_tokens", None)),
        ({"max_tokens": 4}, ["a", "b"], {"finish": "length"}, ("model_context_window_exceeded", None)),
        ({"max_tokens": 4}, ["a"], {"finish": "length"}, ("max_tokens", None)),  # The operator's limit.
        (
            {"max_tokens": 3},
            call("weather", {"city": "Oslo"})[:2],
            {"finish": "length"},
            ("max_tokens", None),
        ),
        ({}, call("weather", {"city": "Oslo"})[:2], {}, ("max_tokens", None)),
    ],
)
def test_stop_reasons(fields, tokens, ending, expected):
    message = answer(tokens, BODY | fields, **ending)
    assert (message["stop_reason"], message["stop_sequence"]) == expected


@pytest.mark.parametrize(
    ("display", "token", "pings"), [("omitted", Reasoning("a"), 2), (None, "", 2), (None, Reasoning("a"), 0)]
)
def test_a_stream_that_would_be_silent_gets_pings(display, token, pings):
    body, tokens = BODY | {"thinking": {"type": "adaptive", "display": display}}, [*[token] * 600, "So."]
    data = scripted.streamed(ROUTE, body, tokens)
    assert scripted.streamed(ROUTE, body, tokens, cuts=(7, 256, 300)) == data
    assert named_events(data).count({"type": "ping"}) == pings
    with (
        scripted.client_of(anthropic.Anthropic, data) as client,
        client.messages.stream(**body, model="m") as it,
    ):
        assert it.get_final_text() == "So."


def test_no_max_tokens_only_fills_the_cache():
    body = BODY | {"max_tokens": 0}
    reply, (delta, _) = scripted.script(ROUTE, body, ["a"], finish="length")
    message = validated(Message, strict_json(reply.whole([delta])))
    assert (message.content, message.stop_reason, message.usage.output_tokens) == ([], "max_tokens", 0)
    assert answer([], body, finish="length")["content"] == []


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_turn_sent_back_gives_the_prompt_of_a_chat_completion(display):
    body = BODY | {"thinking": {"type": "adaptive", "display": display}}
    content = answer([Reasoning("Hé."), "I look.", call("weather", {"city": "Oslo"})], body)["content"]
    assert content[0]["thinking"] == ("" if display == "omitted" else "Hé.")
    call_id = content[-1]["id"]
    said = {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, *content]}
    turns = [QUESTION, said, user(text("And?"), result([text("Sun")], tool_use_id=call_id))]
    calls = [{"id": call_id, "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}]
    messages = [
        {"role": "system", "content": "Be brief."},
        QUESTION,
        {"role": "assistant", "content": "I look.", "reasoning_content": "Hé.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": call_id, "content": "Sun"},
        {"role": "user", "content": "And?"},
    ]
    expected = scripted.turns(ChatRequest.parse, {"messages": messages})
    assert scripted.turns(ROUTE, body | {"system": "Be brief.", "messages": turns}) == expected


def test_what_a_coding_agent_sends_gives_a_prompt_that_can_be_cached():
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    fields = {
        "system": [
            text("x-anthropic-billing-header: cch=4a2f1;"),
            text("You code.", **cached),
            text("Be brief."),
        ],
        "messages": [
            user(text("Rules."), text("Fix it.", **cached)),
            QUESTION,
            {"role": "system", "content": "Now."},
        ],
        "metadata": {"user_id": "someone"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "tools": [WEATHER | cached | {"eager_input_streaming": True}],
    }
    expected = [("system", "You code.\nBe brief."), ("user", "Rules.\nFix it.\nRain?"), ("system", "Now.")]
    assert contents(**fields) == expected


def test_results_documents_and_failures_become_text():
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Snow."}}
    found = {"type": "search_result", "title": "Oslo", "source": "wiki", "content": [text("Cold.")]}
    blocks = [result("No such city", is_error=True), result([document, found]), result(None)]
    assert contents(messages=[user(*blocks)]) == [
        ("tool", "Error: No such city"),
        ("tool", "Notes\nSnow.\nOslo\nwiki\nCold."),
        ("tool", ""),
    ]


def test_a_reminder_is_cleared_by_the_next_question():
    reminder = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    turns = [QUESTION, reminder, {"role": "assistant", "content": "No."}, QUESTION, reminder]
    assert [role for role, _ in contents(messages=turns)] == ["user", "assistant", "user", "system"]


def test_old_thinking_is_cleared_on_request():
    def thought(words):
        return {"role": "assistant", "content": [{"type": "thinking", "thinking": words}, text("So.")]}

    turns = [QUESTION, thought("1"), QUESTION, thought("2"), user(result("Sun")), thought("3"), QUESTION]
    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}
    kept = scripted.turns(ROUTE, BODY | {"messages": turns, "context_management": {"edits": [edit]}})
    assert [turn["reasoning_content"] for turn in kept if "reasoning_content" in turn] == ["2", "3"]


def test_the_conversation_decides_which_tools_are_offered():
    def offered(*turns):
        tools = [WEATHER, WEATHER | {"name": "tides", "defer_loading": True}]
        chat = scripted.conversation(ROUTE, BODY | {"tools": tools, "messages": [QUESTION, *turns]})
        return [tool["function"]["name"] for tool in chat.tools]

    assert offered() == ["weather"]
    assert offered(user(result([{"type": "tool_reference", "tool_name": "tides"}]))) == ["weather", "tides"]
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "tides"}},
        {
            "type": "tool_addition",
            "tool": {"type": "tool_definition", "definition": WEATHER | {"name": "wind"}},
        },
    ]
    assert offered({"role": "system", "content": changes}) == ["tides", "wind"]


def test_a_tools_examples_and_strictness_reach_the_model():
    tool = WEATHER | {"strict": True, "input_examples": [{"city": "Oslo"}]}
    (function,) = (it["function"] for it in scripted.conversation(ROUTE, BODY | {"tools": [tool]}).tools)
    description = 'Rain or sun.\nExample input: {"city":"Oslo"}'
    assert function == {"name": "weather", "description": description, "parameters": CITY, "strict": True}


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"type": "none"}, (0, "auto", True)),
        ({"type": "any", "disable_parallel_tool_use": True}, (1, "required", False)),
        ({"type": "tool", "name": "weather"}, (1, NamedTool("weather"), True)),
    ],
)
def test_tool_choice(choice, expected):
    chat = scripted.conversation(ROUTE, BODY | {"tool_choice": choice})
    assert (len(chat.tools), chat.tool_choice, chat.parallel_tool_calls) == expected


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, None),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}, "none"),
        ({"thinking": {"type": "adaptive"}}, "high"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "low"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "low"),
        ({"thinking": {"type": "enabled", "budget_tokens": 31999}}, "high"),
    ],
)
def test_thinking_sets_the_effort(fields, effort):
    assert scripted.conversation(ROUTE, BODY | fields).reasoning_effort == effort


@pytest.mark.parametrize("fields", [{"output_config": {"format": FORMAT}}, {"output_format": FORMAT}])
def test_schemas_and_sampling_reach_the_request(fields):
    sampling = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "seed": 1, "min_tokens": 2}
    request = scripted.parse(ROUTE, BODY | fields | sampling | {"stop_sequences": ["END"]}).to_request()
    assert (request.schema, request.sampling.stop) == (CITY, ["END"])
    assert {name: getattr(request.sampling, name) for name in sampling} == sampling


@pytest.mark.parametrize(("prefill", "expected"), [("{", (2, True)), ("", (1, False)), ([], (1, False))])
def test_a_last_assistant_turn_is_continued(prefill, expected):
    chat = scripted.conversation(
        ROUTE, BODY | {"messages": [QUESTION, {"role": "assistant", "content": prefill}]}
    )
    assert (len(chat.messages), chat.continue_final_message) == expected


def nested(depth):
    inner = [nested(depth - 1)] if depth else "a"
    return {"type": "document", "source": {"type": "content", "content": inner}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [user(IMAGE)]}, "Could not process image: this API takes only text"),
        ({"messages": [user(result([IMAGE]))]}, "Could not process image"),
        ({"messages": [user(IMAGE | {"type": "document"})]}, "Could not process PDF"),
        ({"messages": [user(nested(0) | {"citations": {"enabled": True}})]}, "citations"),
        ({"messages": [user(nested(100))]}, "nested too deeply"),
        ({"messages": [user({"type": "text"})]}, "has no text"),
        ({"messages": [user({"type": "tool_use", "name": "f"})]}, "'tool_use'"),
        (
            {"messages": [{"role": "assistant", "content": [{"type": "server_tool_use"}]}]},
            "'server_tool_use'",
        ),
        ({"messages": []}, "at least one message"),
        ({"messages": [{"role": "assistant", "content": "{"}], "output_format": FORMAT}, "prefilled"),
        ({"max_tokens": None}, "max_tokens"),
        (
            {"tools": [WEATHER, {"type": "web_search_20250305", "name": "web_search"}]},
            "'web_search_20250305'",
        ),
        ({"tools": [{"name": "f"}]}, "input_schema"),
        ({"tools": [WEATHER, WEATHER]}, "two tools"),
        ({"tool_choice": {"type": "tool"}}, "needs a name"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
        ({"container": "c"}, "container"),
        ({"output_config": {"task_budget": {"total": 9}}}, "task_budget"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "'compact_20260112'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(fields, cause):
    error = scripted.refusal(ROUTE, BODY | fields)
    assert error.status == 400
    assert cause in error.message


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (ApiError(429, "full"), "rate_limit_error", "full"),
        (ApiError(500, "broken"), "api_error", "broken"),
        (ApiError(503, "gone"), "overloaded_error", "gone"),
        *(
            (context_overflow(cause), "invalid_request_error", "prompt is too long: 90 tokens > 63 maximum")
            for cause in (ContextOverflow(64, 90), ContextOverflow(64, 90, at_least=True))
        ),
    ],
)
def test_errors_have_anthropics_shape(error, kind, message):
    body = strict_json(API.errors.body(error))
    assert named_events(API.errors.event(error)) == [body]
    assert validated(ErrorResponse, body).error.to_dict() == {"type": kind, "message": message}


def test_the_client_raises_at_a_streams_error():
    reply, deltas = scripted.script(ROUTE, BODY | {"stream": True}, ["So"])
    data = reply.events(deltas[:1]) + API.errors.event(ApiError(503, "gone"))
    with scripted.client_of(anthropic.Anthropic, data) as client:
        events = client.messages.create(**BODY, model="m", stream=True)
        with pytest.raises(anthropic.APIError, match="gone"):
            list(events)
