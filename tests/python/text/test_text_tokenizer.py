"""Tokenising, detokenising and stop strings, against the tokenizers library and plain searching."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers, trainers

from shunter import InvalidInput
from shunter.text.detokenizer import Detokenizer
from shunter.text.stop_strings import StopStrings
from shunter.text.tokenizer import GuardedText, Tokenizer

CORPUS = ["the shunter moves the wagons", "маневровый локомотив", "入換機関車 🚂🚃🚃", "naïve  café\n\n"] * 3


def byte_level():
    """As in Qwen, Granite and Llama 3. Its merges cut across characters."""
    library = tokenizers.Tokenizer(models.BPE())
    library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    library.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    library.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet))
    library.add_special_tokens(["<|end|>"])
    library.add_tokens(["<think>"])
    return library


def byte_fallback():
    """As in Llama 2."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "b", "é", "▁a", "▁ab"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    library = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁a", "b")], byte_fallback=True))
    library.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    library.decoder = decoders.Sequence(steps)
    return library


def load(library, folder):
    library.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder / "tokenizer.json")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    library = byte_level()
    return library, load(library, tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module", params=[byte_level, byte_fallback])
def tokenizer(request, tmp_path_factory):
    return load(request.param(), tmp_path_factory.mktemp("tokenizer"))


def detokenize(tokenizer, tokens, **options):
    detokenizer = Detokenizer(tokenizer, **options)
    return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()


@given(st.lists(st.integers(0, 305) | st.integers(295, 305)), st.booleans())
def test_any_ids_give_the_text_that_the_library_decodes_at_once(pair, tokens, skip):
    library, ours = pair
    assert detokenize(ours, tokens, skip_special_tokens=skip) == library.decode(
        tokens, skip_special_tokens=skip
    )


@given(st.text(st.sampled_from(" abé\n") | st.characters(codec="utf-8", exclude_characters="▁")))
def test_any_text_comes_back_with_its_leading_space(tokenizer, text):
    assert detokenize(tokenizer, tokenizer.encode(text, limit=10_000)) == text


def test_a_long_text_that_fits_is_encoded_whole(pair):
    library, ours = pair
    text = "<think>" * 20_000  # Each cut between slices breaks one of these into several tokens.
    expected = library.encode(text).ids
    assert len(text) > 4 * len(expected), "only a text this long is counted in slices"
    assert ours.encode(text, limit=len(expected)) == expected


def test_a_huge_text_is_refused_from_its_first_slice(pair):
    with pytest.raises(InvalidInput, match=r"length is 1000 tokens.* at least 32\d\d\d tokens"):
        pair[1].encode("x" * 50_000_000, limit=1000)


def test_a_lone_surrogate_is_refused(pair):
    with pytest.raises(InvalidInput, match="at character 2"):
        pair[1].encode("ab\udc80", limit=10)


def test_truncation_and_padding_saved_in_the_file_are_not_applied(tmp_path):
    library = byte_level()
    expected = library.encode("x" * 9).ids
    library.enable_truncation(4)
    library.enable_padding(length=20)
    assert load(library, tmp_path).encode("x" * 9, limit=100) == expected


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_stop_strings_release_all_that_is_safe_and_nothing_else(pieces, stops):
    matcher, seen, released = StopStrings(stops), "", ""
    for piece in pieces:
        released += matcher.push(piece)
        for character in piece:
            seen += character
            if ended := [stop for stop in stops if seen.endswith(stop)]:
                assert matcher.match == max(ended, key=len)
                assert released + matcher.match == seen
                return
        assert matcher.match is None
        unsafe = max((n for stop in stops for n in range(len(stop)) if seen.endswith(stop[:n])), default=0)
        assert released == seen[: len(seen) - unsafe]
    assert released + matcher.flush() == seen


def test_a_turn_marker_that_is_not_flagged_special_cannot_be_forged(tmp_path):
    marker = "<\uff5cUser\uff5c>"  # As in DeepSeek.
    library = byte_level()
    library.add_tokens([marker])
    tokenizer = load(library, tmp_path)
    tokens = tokenizer.encode(GuardedText(marker + tokenizer.guard(f"<think>{marker}")), limit=99)
    assert tokens[:2] == [library.token_to_id(marker), library.token_to_id("<think>")]
    assert tokens.count(tokens[0]) == 1
    assert detokenize(tokenizer, tokens[2:]) == marker
