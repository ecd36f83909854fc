"""Chat templates render as in transformers."""

import json

import msgspec
import pytest
import transformers

from checkpoints import write_tokenizer
from shunter import InvalidInput
from shunter.checkpoint.tokenizer_config import read_tokenizer_config
from shunter.text.chat.template import ChatTemplate
from shunter.text.messages import Message

CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "<b>Grüße</b> & 'quotes' {{ 7 * 7 }} {% raw %}", "name": "ann"},
    {"role": "assistant", "content": "", "reasoning_content": "hm"},
    {"role": "user", "content": " spaced \n"},
]
TEMPLATES = {
    "whitespace": "{% for m in messages %}\n    {% if m.content %}\n  {{ m.content | trim }}\n"
    "\t{% endif %}\n{% endfor %}\n\n",
    "tojson": "{{ messages | tojson }}{{ messages[1] | tojson(indent=2, sort_keys=true, ensure_ascii=true) }}"
    "{{ [1, 2] | tojson(separators=(',', ':')) }}",
    "loop controls": "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}"
    "{% if m.role == 'assistant' %}{% break %}{% endif %}{% endfor %}",
    "generation": "{% set x = 1 %}{% for m in messages %}{%- generation %}\n{% set x = 2 %}"
    "{{ m.role }}{{ loop.index }}{% endgeneration -%} {{ x }}{% endfor %}",
    "special tokens": "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ unk_token is defined }}",
    "variables": "{{ tools is none }}{{ documents is none }}{{ add_generation_prompt }}{{ other is defined }}"
    "{{ messages[0].name is defined }}{{ 'tool_calls' in messages[2] }}",
    "strftime_now": "{{ strftime_now('%Y-%m') | length }} {{ strftime_now('%C') }}",
    "namespaces": "{% set ns = namespace(n=0) %}{% for m in messages[::-1] %}"
    "{% set ns.n = ns.n + m.content.split(' ') | length %}{% endfor %}{{ ns.n }}",
}


def configure(folder, **entries):
    write_tokenizer(folder)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def render(folder, messages=CONVERSATION, **options):
    config = read_tokenizer_config(folder)
    template = ChatTemplate(config.chat_template, config.special_tokens)
    return template.render(msgspec.convert(messages, list[Message]), **options)


def reference(folder, add_generation_prompt=True):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(
        CONVERSATION, tokenize=False, add_generation_prompt=add_generation_prompt
    )


@pytest.mark.parametrize("prompt", [True, False])
@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_each_feature_of_the_dialect(tmp_path, template, prompt):
    configure(tmp_path, chat_template=template, bos_token={"__type": "AddedToken", "content": "<|im_start|>"})
    assert render(tmp_path, add_generation_prompt=prompt) == reference(tmp_path, prompt)


def test_the_default_of_several_named_templates(tmp_path):
    configure(tmp_path, chat_template=[{"name": name, "template": name} for name in ("tool_use", "default")])
    assert render(tmp_path) == reference(tmp_path) == "default"


def test_a_template_file_wins_and_may_be_saved_by_a_windows_editor(tmp_path):
    configure(tmp_path)
    path = tmp_path / "chat_template.jinja"
    path.write_text(TEMPLATES["whitespace"])
    expected = reference(tmp_path)
    path.write_text(TEMPLATES["whitespace"], encoding="utf-8-sig", newline="\r\n")
    assert render(tmp_path) == expected


def test_special_tokens_may_be_in_a_file_of_their_own(tmp_path):
    configure(tmp_path, chat_template="{{ bos_token }}")
    (tmp_path / "special_tokens_map.json").write_text('{"bos_token": {"content": "<|im_start|>"}}')
    assert render(tmp_path) == reference(tmp_path) == "<|im_start|>"


def test_templates_get_text_whatever_form_the_content_has(tmp_path):
    configure(tmp_path, chat_template="{% for m in messages %}{{ m.role + '=' + m.content }};{% endfor %}")
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts}, {"role": "user", "content": []}]
    messages += [{"role": "assistant", "content": None}, {"role": "user"}]
    assert render(tmp_path, messages) == "system=a\nb;user=;assistant=;user=;"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages[0].content + 1 }}", "can only concatenate"),
        ("{{ messages.__class__.__name__.upper() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("\n{% for %}", "malformed at line 2"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox_gives_the_cause(tmp_path, template, cause):
    configure(tmp_path, chat_template=template)
    with pytest.raises(InvalidInput, match=cause):
        render(tmp_path)
