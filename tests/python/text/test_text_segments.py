"""A text that is tokenized in segments, or comes from the cache, gets the tokens that it would as a whole."""

import random
import threading

import pytest
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from shunter import InvalidInput
from shunter.text import segments
from shunter.text import tokenizer as tokenizer_module
from shunter.text.cancellation import Abandoned, stopped_by
from shunter.text.context_overflow import ContextOverflow
from shunter.text.tokenizer import Tokenizer
from shunter.text.vocabularies import JsonVocabulary

PIECES = [
    "the",
    " wagons",
    " ",
    "  ",
    "\n",
    "\n\n",
    ".",
    "'s",
    "12345",
    "机车",
    "\uff0c",
    "e\u0301",
    "<|a|>",
    "<|b|>",
    "<|",
    "x",
]
WORDS = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def text_of(seed, count):
    return "".join(random.Random(seed).choices(PIECES, k=count))


def library_of(kind):
    library = tokenizers.Tokenizer(models.BPE())
    library.decoder = decoders.ByteLevel()
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    library.pre_tokenizer = {
        "qwen": pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(WORDS), "isolated"), bytes_only]),
        "no words": bytes_only,
        "prefix space": pre_tokenizers.ByteLevel(add_prefix_space=True),
        "metaspace": pre_tokenizers.Metaspace(prepend_scheme="first"),
    }.get(kind, pre_tokenizers.ByteLevel(add_prefix_space=False))
    if kind == "metaspace":
        library.decoder = decoders.Metaspace()
    library.normalizer = {"qwen": normalizers.NFC(), "deepseek": normalizers.Sequence([])}.get(kind)
    library.train_from_iterator([text_of(0, 2000)], trainers.BpeTrainer(vocab_size=400, show_progress=False))
    flags = {"lstrip": kind == "lstrip", "rstrip": kind == "rstrip", "normalized": kind == "deepseek"}
    library.add_special_tokens([AddedToken(spelling, **flags) for spelling in ("<|a|>", "<|b|>")])
    if kind == "overlap":
        library.add_special_tokens(["x<|a"])
    marks = [(spelling, library.token_to_id(spelling)) for spelling in ("<|a|>", "<|b|>")]
    library.post_processor = processors.TemplateProcessing(single="<|a|> $A <|b|>", special_tokens=marks)
    return library


def load(library, folder):
    library.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder / "tokenizer.json")


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that reaches the library."""
    lengths, encode = [], JsonVocabulary.encode
    monkeypatch.setattr(
        JsonVocabulary, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text)
    )
    return lengths


@pytest.mark.parametrize(
    "kind",
    ["gpt2", "qwen", "deepseek", "no words", "prefix space", "metaspace", "lstrip", "rstrip", "overlap"],
)
def test_segments_give_the_whole_texts_tokens(kind, tmp_path, monkeypatch):
    for name, value in (("SHORTEST", 16), ("WINDOW", 24), ("CONTEXT", 32)):
        monkeypatch.setattr(segments, name, value)
    library = library_of(kind)
    ours = load(library, tmp_path)
    for seed in range(6):
        text, special = text_of(seed, 1500), seed % 2 == 0
        expected = library.encode(text, add_special_tokens=special).ids
        assert ours.encode(text, limit=10**6, add_special_tokens=special) == expected


@pytest.mark.parametrize("marks", [400, 401])
def test_a_long_run_of_marks_is_not_cut(tmp_path, marks):
    library = library_of("qwen")
    library.model = models.BPE()
    library.train_from_iterator(["\u3002\u3002 a"], trainers.BpeTrainer(show_progress=False))
    text = "a" * 34_000 + "\u3002" * marks + "a"
    ours = load(library, tmp_path)
    assert ours.encode(text, limit=10**6, add_special_tokens=False) == library.encode(text).ids[1:-1]


@pytest.mark.parametrize("kind", ["qwen", "deepseek"])
def test_a_next_turn_tokenizes_only_what_is_new_and_only_for_its_tenant(kind, tmp_path, tokenized):
    library = library_of(kind)
    ours = load(library, tmp_path)
    history, longer = text_of(1, 20_000), text_of(1, 20_400)

    def characters_tokenized(text, salt):
        tokenized.clear()
        assert list(ours.encode_compact(text, limit=10**6, cache_salt=salt)) == library.encode(text).ids
        return sum(tokenized)

    assert characters_tokenized(history, b"a") == len(history)
    assert characters_tokenized(longer, b"a") < 3000
    assert characters_tokenized(longer, b"b") == len(longer)


def test_the_cache_stays_within_its_bytes_and_keeps_what_is_in_use():
    cache = segments.SegmentCache()
    cache.max_bytes = 50_000
    for number in range(100):
        cache.put(b"", f"{number:2000}", [number] * 500)
        assert list(cache.get(b"", f"{0:2000}")) == [0] * 500
    assert 40_000 < cache.bytes <= 50_000
    assert cache.get(b"", f"{1:2000}") is None


def test_a_long_text_goes_in_slices_and_stops_once_abandoned(tmp_path, tokenized):
    ours, text = load(library_of("qwen"), tmp_path), "the wagons " * 30_000
    ours.encode(text, limit=10**6)
    assert max(tokenized) < 2 * segments.WINDOW
    tokenized.clear()
    abandoned = threading.Event()
    abandoned.set()
    with stopped_by(abandoned), pytest.raises(Abandoned):
        ours.encode(text, limit=10**6)
    assert sum(tokenized) < 2000


@pytest.mark.parametrize("unit", ["\U0001f682", "\U0001f682 a"])
def test_a_short_text_with_far_too_many_tokens_is_never_tokenized_whole(tmp_path, tokenized, unit):
    library = library_of("qwen")
    library.model = models.BPE(
        {letter: at for at, letter in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []
    )
    with pytest.raises(ContextOverflow, match="at least"):
        load(library, tmp_path).encode(unit * (400_000 // len(unit)), limit=100_000)
    assert sum(tokenized) < 150_000


def test_a_run_with_no_break_has_a_limit_even_if_it_would_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "MAX_SEGMENT_BYTES", 150_000)
    with pytest.raises(InvalidInput, match="150001 bytes with no break"):
        load(library_of("qwen"), tmp_path).encode("x" * 150_001, limit=10**6)
