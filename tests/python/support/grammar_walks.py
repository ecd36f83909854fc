"""Random walks through grammars, and what the parser reads from them."""

from functools import cache

import tokenizers

from checkpoints import END_TOKEN, write_tokenizer
from shunter.generation.structured_output import GrammarCompiler
from shunter.text.chat.output_parser import OutputSpec
from shunter.text.detokenizer import Detokenizer
from shunter.text.grammar.lark import SpecialTokens
from shunter.text.grammar.output import OutputConstraint, output_grammar
from shunter.text.tokenizer import Tokenizer
from shunter.text.tool_calls.formats import CALL_FORMATS, DSML, FORMAT_ALIASES, TokenTags
from tool_call_texts import format_of, gather, parts_of

VOCAB_SIZE = 320  # It fills its last word of a mask, as the published ones do.
MARKERS = {"<think>", "</think>", *(it for calls in CALL_FORMATS.values() for it in calls.markers)}
# DeepSeek's tags hold a token, but are not tokens themselves.
MARKERS = sorted(marker for marker in MARKERS if marker == DSML or DSML not in marker)


def vocabularies(tmp_path_factory):
    """Gives a tokenizer and its compiler for each way to spell markers."""

    @cache
    def make(markers):
        folder = tmp_path_factory.mktemp("vocabulary")
        write_tokenizer(folder)
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        if markers != "bytes":
            (backend.add_tokens if markers == "tokens" else backend.add_special_tokens)(MARKERS)
        backend.save(str(folder / "tokenizer.json"))
        tokenizer = Tokenizer.find(folder)
        return tokenizer, GrammarCompiler(tokenizer, VOCAB_SIZE, {END_TOKEN})

    return make


def allowed(mask):
    return [token for token in range(VOCAB_SIZE) if mask[token // 8] >> token % 8 & 1]


def sample_tokens(matcher, tokenizer, source, spec=None):
    """Random tokens that lean towards endings, with random drafts, which must leave no trace."""
    texts = ('"', "}", "]", "</think>", "\n</parameter>\n", "</v>\n")
    if spec is not None and isinstance(spec.calls.tags, TokenTags):
        texts += (spec.calls.tags.after_value,)
    endings = [*(tokenizer.encode(text, limit=99) for text in texts), [END_TOKEN]]
    tokens, plan = [], []
    while tokens[-1:] != [END_TOKEN]:
        assert len(tokens) < 20_000
        options = allowed(matcher.bitmasks(tokens[-1:], source.choices(range(VOCAB_SIZE), k=3)))
        if not plan and source.random() < 0.4:
            plan = list(source.choice(endings))
        if plan and plan[0] not in options:
            plan = []
        tokens.append(plan.pop(0) if plan else source.choice(options))
    return tokens[:-1]


def answer_of(tokens, tokenizer, spec):
    detokenizer = Detokenizer(tokenizer, kept=spec.markers)
    return gather(parts_of(map(detokenizer.push, tokens), constrained=True, **vars(spec)))


def admits(matcher, tokenizer, text):
    tokens = [*tokenizer.encode(text, limit=9999), END_TOKEN]
    masks, size = matcher.copy().bitmasks([], tokens), VOCAB_SIZE // 8
    return len(masks) == len(tokens) * size and END_TOKEN in allowed(masks[-size:])


def start(vocabulary, name, tools, *, free_text=False, **spec):
    tokenizer, grammars = vocabulary
    spec = OutputSpec(calls=format_of(name), tools=tools, forced=not free_text, **spec)
    grammar = output_grammar(
        OutputConstraint(tools=tools, free_text=free_text),
        spec,
        FORMAT_ALIASES.get(name, name),
        SpecialTokens.of(tokenizer),
    )
    return grammars.compile(grammar), tokenizer, spec
