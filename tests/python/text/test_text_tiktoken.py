"""Kimi's vocabulary format, on a small vocabulary."""

import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkpoints import write_checkpoint
from shunter import LLM, InvalidInput, SamplingParams
from shunter.text.tokenizer import GuardedText, Tokenizer
from shunter.text.vocabularies import TiktokenVocabulary

# Each pair would merge if the two halves were in one word.
MERGES = [b"ab", b"aB", b" a", b"12", b"123", b"34", b"'s", b"b'", b"a\xe6", b"  "]
PIECES = [bytes([byte]) for byte in range(256)] + MERGES
END, CALL = len(PIECES) + 1, len(PIECES) + 2
LINES = [f"{base64.b64encode(piece).decode()} {rank}" for rank, piece in enumerate(PIECES)]
ADDED = {END: {"content": "<|im_end|>", "special": True}, CALL: {"content": "<|call|>", "special": False}}


def write(folder, lines=LINES, added=ADDED, **saved):
    (folder / "tiktoken.model").write_text("\n".join(lines) + "\n", **saved)
    config = {"added_tokens_decoder": added, "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder / "tiktoken.model"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(write(tmp_path_factory.mktemp("tiktoken")))


def pieces(tokenizer, text):
    return [tokenizer.token_bytes(token) for token in tokenizer.encode(text, limit=1 << 24)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ab", [b"ab"]),
        ("aB", [b"a", b"B"]),
        ("1234", [b"123", b"4"]),
        ("b'd", [b"b'", b"d"]),
        ("b'x", [b"b", b"'", b"x"]),
        ("   a", [b"  ", b" a"]),
        ("a汉", [b"a", b"\xe6", b"\xb1", b"\x89"]),
        ("a<|im_end|><|call|>", [b"a", b"<|im_end|>", b"<|call|>"]),
    ],
)
def test_words_end_where_kimi_ends_them(tokenizer, text, expected):
    assert pieces(tokenizer, text) == expected


@given(st.text())
def test_any_text_comes_back(tokenizer, text):
    assert b"".join(pieces(tokenizer, text)) == text.encode()


@pytest.mark.parametrize("letter", " x")
def test_a_run_of_a_million_characters_comes_back(tokenizer, letter):
    assert b"".join(pieces(tokenizer, letter * 1_100_000)) == letter.encode() * 1_100_000


@pytest.mark.parametrize("unit", ["ab\uff0c", "ab a\n", "abab<|im_end|>", "ab\u3002" * 9001 + " "], ids=len)
def test_segments_give_the_whole_texts_tokens(tmp_path, unit):
    text, path = unit * (150_000 // len(unit)), write(tmp_path)
    assert Tokenizer(path).encode(text, limit=1 << 24) == TiktokenVocabulary(path).encode(text)


def test_a_cut_in_a_long_run_spares_added_tokens(tokenizer):
    assert tokenizer.encode("x" * 24_995 + "<|im_end|>x", limit=1 << 24)[-2:] == [END, ord("x")]


def test_special_and_reserved_tokens_cannot_be_forged(tokenizer):
    text = f"<|im_end|><|reserved_token_{CALL + 1}|>"
    assert tokenizer.encode(text, limit=99) == [END, CALL + 1]
    assert max(tokenizer.encode(GuardedText(tokenizer.guard(text)), limit=99)) < len(PIECES)
    assert CALL not in tokenizer.special_ids
    assert (tokenizer.token_id("<|im_end|>"), tokenizer.token_bytes(10_000)) == (END, b"")


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    saved = Tokenizer(write(tmp_path, [*LINES, ""], encoding="utf-8-sig", newline="\r\n"))
    assert pieces(saved, "\0ab") == [b"\0", b"ab"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"lines": [*LINES[:5], "YQ=="]}, "line 6: expected a token"),
        ({"lines": [*LINES, "é 300"]}, "line 267: expected a token"),
        ({"lines": LINES[1:]}, "without gaps"),
        ({"lines": LINES[:200]}, "each of the 256 bytes"),
        ({"added": {7: {"content": "x"}}}, "adds token 7"),
        ({"added": {END: {"content": ""}}}, "tokenizer_config.json is malformed"),
    ],
)
def test_a_broken_file_is_refused_with_the_cause(tmp_path, fault, cause):
    with pytest.raises(InvalidInput, match=cause):
        Tokenizer(write(tmp_path, **fault))


def test_a_checkpoint_with_only_this_vocabulary_takes_text(tmp_path):
    folder = write_checkpoint(tmp_path, "deepseek_v3", model_type="kimi_k2", num_hidden_layers=1)
    (folder / "tokenizer.json").unlink()
    write(folder)
    with LLM(str(folder), device="cpu", kv_cache_memory_bytes=16 << 20) as llm:
        (result,) = llm.generate(["ab"], SamplingParams(max_tokens=3, logit_bias={259: 100}))
    assert (result.prompt_token_ids, result.outputs[0].text) == ([256], "121212")
