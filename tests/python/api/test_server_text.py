"""The text of answers, from a model that recites a known one."""

import pytest

from checkpoints import END_TOKEN
from reciter import CUE, RECITAL, RECITAL_TOKENS, TEXTLESS_TOKEN
from serving import CHAT, COMPLETIONS

HELLO = [{"role": "user", "content": "Hello"}]


def streamed_pieces(server, **fields):
    return [chunk["choices"][0]["text"] for chunk in server.stream(COMPLETIONS, {"prompt": CUE} | fields)]


@pytest.mark.parametrize("max_tokens", range(1, len(RECITAL.encode()) + 1))
def test_streamed_text_equals_buffered_text_wherever_max_tokens_cuts(reciter, max_tokens):
    expected = RECITAL.encode()[:max_tokens].decode(errors="replace")
    choice = reciter.complete(CUE, max_tokens=max_tokens)
    assert (choice["text"], choice["finish_reason"]) == (expected, "length")
    assert "".join(streamed_pieces(reciter, max_tokens=max_tokens)) == expected


@pytest.mark.parametrize(("path", "body"), [(COMPLETIONS, {"prompt": CUE}), (CHAT, {"messages": HELLO})])
def test_plain_events_have_the_shape_of_the_fuller_ones(reciter, path, body):
    def streamed(**fields):
        choices = [chunk["choices"][0] for chunk in reciter.stream(path, body | {"n": 2} | fields)]
        kept = [{name: value for name, value in one.items() if "token_ids" not in name} for one in choices]
        return sorted(kept, key=lambda one: one["index"])

    assert streamed() == streamed(return_token_ids=True)


def test_a_character_is_streamed_whole_with_its_last_byte(reciter):
    assert streamed_pieces(reciter, max_tokens=12) == ["H", "i", " ", "", "é", "", "", "€", "", "", "", "🚃"]


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        ("<END>", "Hi é€🚃", "<END>"),
        ("€🚃", "Hi é", "€🚃"),
        ("Hi", "", "Hi"),
        (["ok", "<END>o", "ND"], "Hi é€🚃<E", "ND"),
        ("<ENDS>", RECITAL, None),
        ("okay", RECITAL, None),
    ],
)
def test_no_part_of_a_stop_string_is_streamed(reciter, stop, text, reason):
    choice = reciter.complete(CUE, max_tokens=100, stop=stop)
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (text, "stop", reason)
    assert "".join(streamed_pieces(reciter, max_tokens=100, stop=stop)) == text


def test_held_text_is_released_when_max_tokens_ends_inside_a_stop_string(reciter):
    assert "".join(streamed_pieces(reciter, max_tokens=15, stop="<END>")) == "Hi é€🚃<EN"


def test_a_stop_string_can_be_kept(reciter):
    assert reciter.complete(CUE, stop="é€", include_stop_str_in_output=True)["text"] == "Hi é€"


def test_a_stop_token_ends_the_text_before_it(reciter):
    space = reciter.complete(CUE, max_tokens=3)["token_ids"][2]
    choice = reciter.complete(CUE, stop_token_ids=[space], ignore_eos=True)
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == ("Hi", "stop", space)


def test_an_id_beyond_the_tokenizer_has_no_text(reciter):
    choice = reciter.complete(CUE, max_tokens=100, logprobs=2)
    assert choice["token_ids"][-2:] == [TEXTLESS_TOKEN, END_TOKEN]
    assert choice["logprobs"]["tokens"][-2:] == [f"token_id:{TEXTLESS_TOKEN}", "<|im_end|>"]
    assert (choice["text"], choice["finish_reason"]) == (RECITAL, "stop")


def test_ignore_eos_goes_on_and_hides_special_tokens_unless_asked(reciter):
    fields = {"max_tokens": RECITAL_TOKENS + 3, "ignore_eos": True}
    assert reciter.complete(CUE, **fields)["text"] == f"{RECITAL}\nHi"
    assert reciter.complete(CUE, **fields, skip_special_tokens=False)["text"] == f"{RECITAL}<|im_end|>\nHi"


def test_completions_stop_at_16_tokens_by_default_and_chats_do_not(reciter):
    assert len(reciter.complete(CUE)["token_ids"]) == 16
    assert len(reciter.complete(CUE, max_tokens=None)["token_ids"]) == RECITAL_TOKENS
    assert reciter.post(CHAT, {"messages": HELLO})["usage"]["completion_tokens"] == RECITAL_TOKENS


def test_the_openai_client_chats(reciter):
    with reciter.client() as client:
        answer = client.chat.completions.create(model="m", messages=HELLO, logprobs=True, top_logprobs=2)
    (choice,) = answer.choices
    assert (answer.object, answer.model) == ("chat.completion", "m")
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        RECITAL,
        "stop",
    )
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries[:-1]) == RECITAL.encode()
    assert all(
        len(entry.top_logprobs) == 2 and entry.top_logprobs[0].token == entry.token for entry in entries
    )


def test_the_openai_client_assembles_a_stream_of_several_choices(reciter):
    request = {"model": "m", "messages": HELLO, "n": 2, "stream_options": {"include_usage": True}}
    with reciter.client() as client, client.chat.completions.stream(**request, logprobs=True) as stream:
        answer = stream.get_final_completion()
    assert [(choice.message.role, choice.message.content) for choice in answer.choices] == [
        ("assistant", RECITAL)
    ] * 2
    assert [len(choice.logprobs.content) for choice in answer.choices] == [RECITAL_TOKENS] * 2
    assert answer.usage.completion_tokens == 2 * RECITAL_TOKENS


def test_the_openai_client_completes_and_lists_models(reciter):
    with reciter.client() as client:
        request = {"model": "m", "prompt": CUE, "max_tokens": 5}
        assert client.completions.create(**request).choices[0].text == "Hi é"
        assert (
            "".join(chunk.choices[0].text for chunk in client.completions.create(**request, stream=True))
            == "Hi é"
        )
        assert [model.id for model in client.models.list()] == ["m"]
        assert client.models.retrieve("m").max_model_len == 1024
