"""Prompts that `continue_final_message`, `reasoning_effort` and `truncate_prompt_tokens` change."""

from types import SimpleNamespace

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints import CHAT_TEMPLATE, END_TOKEN, write_tokenizer
from shunter import InvalidInput
from shunter.checkpoint.tokenizer_config import read_tokenizer_config
from shunter.generation.chat import Chat, ChatOptions
from shunter.generation.truncation import encode_truncated
from shunter.text.messages import FunctionCall, Message, ToolCall
from shunter.text.tokenizer import Tokenizer

QUESTION = Message("user", "Well?")
TRIMMING = CHAT_TEMPLATE.replace("message['content']", "message['content'] | trim")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its tokenizer puts a token before each text, and another after."""
    path = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(path)
    backend = tokenizers.Tokenizer.from_file(str(path / "tokenizer.json"))
    ends = [(backend.id_to_token(token), token) for token in (END_TOKEN - 1, END_TOKEN)]
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=[ends[0][0], "$A", ends[1][0]], special_tokens=ends
    )
    backend.save(str(path / "tokenizer.json"))
    return path


def chat_with(folder, template, **options):
    (folder / "other.jinja").write_text(template)
    chosen = ChatOptions(chat_template=folder / "other.jinja", **options)
    return Chat(read_tokenizer_config(folder), Tokenizer.find(folder), chosen)


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, TRIMMING], ids=["verbatim", "trimming"])
@pytest.mark.parametrize("words", ["Well?", "It is ", "", "a<|im_end|>\n"])
def test_a_message_is_continued_as_in_transformers(folder, template, words):
    prompt = chat_with(folder, template).render(
        [QUESTION, Message("assistant", words)], continue_final_message=True
    )
    assert str(prompt) == transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": words}],
        chat_template=template,
        continue_final_message=True,
        tokenize=False,
    )
    assert Tokenizer.find(folder).encode(prompt, limit=99, add_special_tokens=False).count(END_TOKEN) == 1


def test_a_message_that_would_lose_a_part_is_not_continued(folder):
    dropping = chat_with(folder, "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}")
    with pytest.raises(InvalidInput, match="rewrites the last message"):
        dropping.render([QUESTION, Message("assistant", "a</think>b")], continue_final_message=True)
    calling = Message("assistant", "a", tool_calls=(ToolCall(function=FunctionCall("f")),))
    with pytest.raises(InvalidInput, match="tool calls"):
        dropping.render([QUESTION, calling], continue_final_message=True)


@pytest.mark.parametrize(
    ("words", "begun"), [("<think>So", True), ("<think>So</think>Yes", False), ("So", False)]
)
def test_continued_reasoning_is_read_as_reasoning(folder, words, begun):
    chat = chat_with(folder, CHAT_TEMPLATE, reasoning_parser="qwen3")
    prompt = chat.render(
        [Message("user", "<think>"), Message("assistant", words)], continue_final_message=True
    )
    assert chat.output_spec(prompt, (), one_call=False).reasoning_begun == begun


@pytest.mark.parametrize(
    ("effort", "variables", "shown"),
    [
        (None, {}, ",default,"),
        ("none", {}, "none,False,False"),
        ("high", {"reasoning_effort": "low"}, "high,True,True"),
        ("high", {"enable_thinking": False}, "high,False,"),
    ],
)
def test_an_effort_reaches_the_template_and_its_switches(folder, effort, variables, shown):
    template = "{{ reasoning_effort }},{{ enable_thinking }},{{ thinking }}"
    chat = chat_with(folder, template, default_chat_template_kwargs={"enable_thinking": "default"})
    assert str(chat.render([QUESTION], variables=variables, reasoning_effort=effort)) == shown


@settings(max_examples=30)
@given(
    text=st.text("aé🚃 ", max_size=9) | st.just("<|im_end|>" * 9000 + "xyz"),
    count=st.integers(3, 20) | st.just(5000),
    side=st.sampled_from(["left", "right"]),
    special=st.booleans(),
)
def test_truncation_is_that_of_the_tokenizers_library(folder, text, count, side, special):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.enable_truncation(count, direction=side)
    tokenizer = Tokenizer.find(folder)
    model = SimpleNamespace(info=SimpleNamespace(max_model_len=9999), require_tokenizer=lambda _: tokenizer)
    tokens = encode_truncated(model, text, count, side, max_tokens=None, add_special_tokens=special)
    assert tokens == backend.encode(text, add_special_tokens=special).ids
