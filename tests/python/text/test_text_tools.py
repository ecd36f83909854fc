"""Tools and earlier calls reach a template as in transformers, and a checkpoint's format is recognised."""

import json

import msgspec
import pytest
import tokenizers
import transformers

from checkpoints import write_tokenizer
from shunter import InvalidInput
from shunter.checkpoint.tokenizer_config import read_tokenizer_config
from shunter.generation.chat import Chat, ChatOptions
from shunter.text.detokenizer import Detokenizer
from shunter.text.messages import Message
from shunter.text.tokenizer import Tokenizer
from shunter.text.tool_calls.formats import CALL_FORMATS
from tool_call_texts import SPEAKERS, WEATHER, dump

ARGUMENTS = {"city": "Zürich 👋🏿", "days": [1, None]}
EACH_CALL = "{{ tools | tojson }}{% for m in messages %}{% for c in m.tool_calls %}#{% endfor %}{% endfor %}"


def chat_with(folder, template, special_tokens=(), **options):
    write_tokenizer(folder)
    vocabulary = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    vocabulary.add_special_tokens(list(special_tokens))
    vocabulary.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    return Chat(read_tokenizer_config(folder), Tokenizer.find(folder), ChatOptions(**options))


def history(arguments, content=None):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "content": "dry", "tool_call_id": "c1"},
    ]


def render(chat, messages, tools=(WEATHER,), **options):
    return chat.render(msgspec.convert(messages, list[Message]), tools=tools, **options)


@pytest.mark.parametrize("sent", [ARGUMENTS, json.dumps(ARGUMENTS)], ids=["an object", "a string"])
@pytest.mark.parametrize(
    ("use", "arguments", "content"),
    [
        ("{{ c.function.arguments | tojson }}{{ m | tojson(ensure_ascii=true) }}", ARGUMENTS, None),
        ("{% for k, v in c.function.arguments | items %}{{ k }}={{ v }}{% endfor %}", ARGUMENTS, None),
        (
            "{% if m.content is none %}{{ c.type + c.function.arguments + '.' }}{% endif %}",
            dump(ARGUMENTS),
            None,
        ),
        ("{{ c.function.arguments }}", dump(ARGUMENTS), None),
        ("{{ '</think>' in m.content }}{{ c | tojson }}", ARGUMENTS, ""),
    ],
    ids=["as JSON", "walked", "added to a string", "printed", "no null"],
)
def test_a_template_gets_an_earlier_call_in_the_form_that_it_needs(tmp_path, sent, use, arguments, content):
    chat = chat_with(tmp_path, EACH_CALL.replace("#", use))
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = reference.apply_chat_template(history(arguments, content), [WEATHER], tokenize=False)
    assert str(render(chat, history(sent))) == expected


@pytest.mark.parametrize("arguments", ["", None, "null", "{}"])
def test_an_earlier_call_may_have_no_arguments(tmp_path, arguments):
    chat = chat_with(tmp_path, EACH_CALL.replace("#", "{{ c.function.arguments }}"))
    assert str(render(chat, history(arguments), tools=())) == "null{}"


@pytest.mark.parametrize("arguments", ['{"city": "Zü', "{'a': 1}", "[1]", '{"a":' * 5000], ids=range(4))
@pytest.mark.parametrize(
    "use",
    [
        "{{ c.function.arguments | tojson }}",
        "{{ '' + c.function.arguments }}",
        "{% for k, v in c.function.arguments | items %}{{ v }}{% endfor %}",
    ],
)
def test_earlier_arguments_that_are_no_json_object_are_shown_as_they_are(tmp_path, arguments, use):
    chat = chat_with(tmp_path, EACH_CALL.replace("#", use))
    assert str(render(chat, history(arguments), tools=())) == "null" + arguments


@pytest.mark.parametrize("ascii_only", ["true", "false"])
def test_no_tool_call_or_variable_can_end_a_turn(tmp_path, ascii_only):
    chat = chat_with(tmp_path, "{{ [tools, messages, note] | tojson(ensure_ascii=%s) }}" % ascii_only)  # noqa: UP031
    end = "<|im_end|>"
    tool = {"function": {"name": "f", "description": end, "parameters": {end: [end]}}}
    prompt = render(chat, history(json.dumps({end: end})), [tool], variables={"note": {"a": end}})
    tokenizer = Tokenizer.find(tmp_path)
    assert str(prompt).count(end) == 6
    assert tokenizer.token_id(end) not in tokenizer.encode(prompt, limit=10_000)


@pytest.mark.parametrize("first", [[], [{"role": "system", "content": "Be brief."}]])
def test_a_template_without_tools_gets_them_in_the_system_message(tmp_path, first):
    chat = chat_with(tmp_path, "{% for m in messages %}[{{ m.role }} {{ m.content }}]{% endfor %}")
    prompt = str(render(chat, [*first, {"role": "user", "content": "Rain?"}]))
    assert prompt.startswith("[system Be brief.\n\n## Tools" if first else "[system ## Tools")
    assert "### weather\nDescription: The weather in a city." in prompt
    assert prompt.endswith(f"{dump(WEATHER['function']['parameters'])}][user Rain?]")


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v31"])
def test_the_listing_shows_a_call_in_the_templates_own_spelling(tmp_path, family):
    markers = CALL_FORMATS["deepseek_v3"].markers
    template = "{# SPOKEN #}{% for m in messages %}{{ m.content }}{% endfor %}"
    template = template.replace("SPOKEN", SPEAKERS[family]([("f", {})]))
    tool = {"function": {"name": "f", "description": "".join(markers)}}
    prompt = render(chat_with(tmp_path, template, markers), history({})[:1], [tool])
    assert str(prompt).endswith(
        SPEAKERS[family]([("tool_name", {})]).replace("{}", "arguments_as_json") + "Rain?"
    )
    tokenizer = Tokenizer.find(tmp_path)
    tokens = tokenizer.encode(prompt, limit=10_000)
    assert [tokens.count(tokenizer.token_id(marker)) for marker in markers] == [1] * len(markers)


@pytest.mark.parametrize("name", SPEAKERS)
def test_the_template_shows_the_format(tmp_path, name):
    chat = chat_with(tmp_path, SPEAKERS[name]([("f", {"a": 1})]), ["<tool_call>"])
    assert (chat.call_format, chat.may_reason) == (name.replace("v31", "v3"), False)


def test_the_vocabulary_shows_it_otherwise_and_its_special_markers_are_decoded(tmp_path):
    markers = ["<|tool_calls_section_begin|>", "<|tool_call_argument_begin|>", "</think>"]
    chat = chat_with(tmp_path, "<think>{{ '\\n' }}", markers)
    spec = chat.output_spec(render(chat, history({})), [WEATHER], one_call=False)
    assert (chat.call_format, spec.reasoning_begun) == ("kimi_k2", True)
    tokenizer = Tokenizer.find(tmp_path)
    detokenizer = Detokenizer(tokenizer, kept=spec.markers)
    assert [detokenizer.push(tokenizer.token_id(text)) for text in [*markers, "<|im_end|>"]] == [*markers, ""]


def test_an_unknown_parser_is_refused_with_the_known_ones():
    with pytest.raises(
        InvalidInput, match=r"--tool-call-parser must be one of auto, .*hermes.* but is 'mistral'"
    ):
        ChatOptions(tool_call_parser="mistral")
