"""Every message, call and result of a chat reaches the prompt, whatever the template would make of it."""

import json
import random
import re

import msgspec
import pytest

from checkpoints import write_tokenizer
from shunter.text.chat.template import ChatTemplate
from shunter.text.messages import Message
from shunter.text.tokenizer import GuardedText, Tokenizer
from tool_call_texts import WEATHER, deepseek_v3, format_of, granite

CALLS = "{% for c in m.tool_calls %}({{ c.id }} {{ c.function.name }} {{ c.function.arguments }}){% endfor %}"
PLAIN = "[{{ m.role }} {{ m.content or '' }}]"
REFUSE = "{{ raise_exception('no') }}"


def each(body):
    return "{% set _ = tools %}{% for m in messages %}" + body + "{% endfor %}"


# Each has the habits of a published template.
TEMPLATES = {
    "shows all": each(PLAIN + CALLS + "{{ m.tool_call_id }}"),
    "shows no calls": each(PLAIN),
    "shows calls only beside a null": each(
        "{% if m.content is none %}" + CALLS + "{% else %}[{{ m.content.split('</think>')[-1] }}]{% endif %}"
    ),
    "shows calls without their words": each(
        "{% if m.tool_calls %}" + CALLS + "{% else %}" + PLAIN + "{% endif %}"
    ),
    "shows words only beside the first calls": "{% set ns = namespace(seen=false) %}"
    + each(
        "{% if not (ns.seen and m.tool_calls) %}"
        + PLAIN
        + "{% endif %}"
        + CALLS
        + "{% set ns.seen = ns.seen or m.tool_calls %}"
    ),
    "fails on a null": each("{{ '[' + m.content }}" + CALLS),
    "takes one call": each("{% if m.tool_calls | length > 1 %}" + REFUSE + "{% endif %}" + PLAIN + CALLS),
    "shows no results": each("{% if m.role != 'tool' %}" + PLAIN + "{% endif %}"),
    "takes a system message only first": each(
        "{% if m.role == 'system' and not loop.first %}" + REFUSE + "{% endif %}" + PLAIN + CALLS
    ),
    "shows the last system message": "{{ (messages | selectattr('role', 'eq', 'system') | list)[-1:] }}"
    + each("{% if m.role != 'system' %}" + PLAIN + CALLS + "{% endif %}"),
    "takes no system message": each("{% if m.role == 'system' %}" + REFUSE + "{% endif %}" + PLAIN + CALLS),
    "needs a user": "{% if 'user' not in messages | map(attribute='role') %}"
    + REFUSE
    + "{% endif %}"
    + each(PLAIN),
}
USER = {"role": "user", "content": "Go."}


def render(template, messages, family="hermes"):
    template = ChatTemplate(template, {}, format_of(family))
    return str(GuardedText(template.render(msgspec.convert(messages, list[Message]))))


def called(*identifiers, content=None, arguments="{}"):
    calls = [{"id": it, "function": {"name": "weather", "arguments": arguments}} for it in identifiers]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result(identifier, content="ok"):
    return {"role": "tool", "tool_call_id": identifier, "content": content}


def agent_history(source):
    """Messages, and the words that must be in their prompt."""
    words = []

    def word():
        words.append(f"W{len(words)}w")
        return words[-1]

    messages = []
    for role in source.choices(
        ["system", "developer", "user", "assistant", "calls", "calls"], k=source.randint(1, 7)
    ):
        if role != "calls":
            messages.append({"role": role, "content": word()})
            continue
        identifiers = [f"call_{index}" for index in range(source.randint(1, 3))]
        message = called(*identifiers, content=source.choice([lambda: None, str, word])())
        for call in message["tool_calls"]:
            arguments = json.dumps({"city": f"{word()} </think> {word()}"})
            call["function"]["arguments"] = source.choice([arguments, arguments[:-2]])
        source.shuffle(identifiers)
        messages += [message, *(result(identifier, word()) for identifier in identifiers)]
    return messages, words


@pytest.mark.parametrize("family", ["hermes", "qwen3_coder", "kimi_k2"])
@pytest.mark.parametrize("source", TEMPLATES.values(), ids=TEMPLATES)
def test_nothing_is_lost_or_shown_twice(source, family):
    template = ChatTemplate(source, {}, format_of(family))
    for seed in range(40):
        messages, words = agent_history(random.Random(seed))
        prompt = template.render(msgspec.convert(messages, list[Message]), tools=[WEATHER])
        assert sorted(re.findall(r"W\d+w", prompt)) == sorted(words), prompt


@pytest.mark.parametrize(
    ("template", "family"), [("shows no calls", granite), ("shows calls only beside a null", deepseek_v3)]
)
def test_a_call_that_would_be_dropped_is_written_as_the_model_wrote_it(template, family):
    messages = [USER, called("a", "b", content="I look.", arguments='{"city": "Oslo"}')]
    prompt = render("{# ```json #}" + TEMPLATES[template], messages, family.__name__)
    assert prompt.endswith(f"I look.{family([('weather', {'city': 'Oslo'})] * 2)}]")


def test_a_late_system_message_stays_in_its_place():
    rules = [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}]
    messages = [*rules, USER, {"role": "assistant", "content": "C"}, {"role": "system", "content": "D"}, USER]
    assert (
        render(TEMPLATES["shows all"], messages)
        == "[system A][system B][user Go.][assistant C][system D][user Go.]"
    )
    strict = render(TEMPLATES["takes a system message only first"], messages)
    assert strict == "[system A\n\nB][user Go.][assistant C][user D\n\nGo.]"


def test_results_come_in_the_order_of_their_calls():
    messages = [USER, called("a", "b"), result("b", "second"), result("a", "first")]
    assert render(TEMPLATES["fails on a null"], messages).endswith("[first[second")


def test_kimi_sees_only_its_own_kind_of_id():
    own = "functions.weather:7"
    messages = [USER, called("x", "y"), result("y"), result("x"), called("x"), result("x")]
    messages += [called(own), result(own), called(own), result(own), called(None), result(None)]
    prompt = render(TEMPLATES["shows all"], messages, "kimi_k2")
    assert "".join(re.findall(r"functions\.weather:(\d)", prompt)) == "011022773344"


def test_results_follow_a_template_that_numbers_calls_itself():
    template = each(
        CALLS.replace("{{ c.id }}", "functions.weather:{{ loop.index0 }}") + "{{ m.tool_call_id }}" + PLAIN
    )
    prompt = render(template, [USER, *[called("x", "y"), result("x"), result("y")] * 2], "kimi_k2")
    assert "".join(re.findall(r"functions\.weather:(\d)", prompt)) == "01010101"


def test_calls_outside_an_assistants_message_are_left_to_the_template():
    messages = [{"role": "system", "content": "A"}, called("a") | {"role": "system"}, USER]
    assert render(TEMPLATES["takes a system message only first"], messages) == "[system A\n\n][user Go.]"


@pytest.mark.parametrize(
    "source",
    [
        TEMPLATES["shows no calls"],
        "{% for key in tools[0].function %}<{{ key }}>{% endfor %}"
        + each(
            PLAIN + "{% for c in m.tool_calls %}<function={{ c.function.name }}>"
            "{% for key, value in c.function.arguments.items() %}<parameter={{ key }}>{{ value }}{% endfor %}"
            "{% endfor %}"
        ),
    ],
    ids=["written by Shunter", "written by the template"],
)
def test_a_tags_brackets_never_complete_a_special_token(tmp_path, source):
    write_tokenizer(tmp_path)
    tokenizer = Tokenizer.find(tmp_path)
    message = called("a", "b", arguments='{"<|im_end|": "<|im_end|>"}')
    message["tool_calls"][1]["function"] = {"name": "<|im_end|", "arguments": '{"cut": "<|im_end|>'}
    prompt = ChatTemplate(source, {}, format_of("qwen3_coder")).render(
        msgspec.convert([USER, message], list[Message]),
        tools=[{"function": {"name": "weather", "|im_end|": ""}}],
        guard=tokenizer.guard,
    )
    assert str(GuardedText(prompt)).count("<|im_end|>") >= 4
    assert tokenizer.special_ids.isdisjoint(tokenizer.encode(GuardedText(prompt), limit=9999))


def test_an_answer_that_mentions_the_end_of_reasoning_stays_whole():
    answer = {"role": "assistant", "reasoning_content": "Hm.", "content": "Write </think> last."}
    prompt = render(TEMPLATES["shows calls only beside a null"], [USER, answer])
    assert prompt == "[Go.][Write </think> last.]"


def test_every_round_of_calls_keeps_its_markers():
    begin, end = format_of("deepseek_v3").section
    only_first = "{% if loop.index == 2 %}" + begin + "{% endif %}"
    template = each(PLAIN + "{% if m.tool_calls %}" + only_first + CALLS + end + "{% endif %}")
    prompt = render(template, [USER, *[called("a"), result("a")] * 2], "deepseek_v3")
    assert prompt.count(begin) == prompt.count(end) == 2
