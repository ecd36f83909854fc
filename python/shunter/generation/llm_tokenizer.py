"""What `LLM.get_tokenizer` returns."""

from collections.abc import Iterable, Mapping, Sequence
from operator import index
from typing import Any, SupportsIndex

from shunter.generation.chat import Chat
from shunter.generation.llm_inputs import parse_conversation
from shunter.text.detokenizer import Detokenizer
from shunter.text.messages import JsonObject
from shunter.text.tokenizer import GuardedText, Tokenizer


class LLMTokenizer:
    """The methods of a transformers tokenizer that programs call around `LLM`, on the engine's own."""

    def __init__(self, tokenizer: Tokenizer, chat: Chat, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._chat = chat
        self.vocab_size = vocab_size  # This is the model's, so it counts ids that only pad the vocabulary.
        self.bos_token, self.eos_token, self.pad_token = (
            chat.special_tokens.get(name) for name in ("bos_token", "eos_token", "pad_token")
        )
        self.bos_token_id, self.eos_token_id, self.pad_token_id = (
            None if text is None else tokenizer.token_id(text)
            for text in (self.bos_token, self.eos_token, self.pad_token)
        )

    def __len__(self) -> int:
        return self.vocab_size

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True) -> "Encoding":
        if isinstance(text, str):
            return Encoding(input_ids=self.encode(text, add_special_tokens))
        return Encoding(input_ids=[self.encode(one, add_special_tokens) for one in text])

    def encode(self, text: str | GuardedText, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(text, limit=len(str(text)), add_special_tokens=add_special_tokens)

    def decode(self, token_ids: int | Iterable[SupportsIndex], skip_special_tokens: bool = False) -> str:
        detokenizer = Detokenizer(self._tokenizer, skip_special_tokens=skip_special_tokens)
        tokens = token_ids if isinstance(token_ids, Iterable) else [token_ids]
        return "".join([detokenizer.push(index(token)) for token in tokens]) + detokenizer.flush()

    def batch_decode(
        self, sequences: Iterable[Iterable[SupportsIndex]], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(tokens, skip_special_tokens) for tokens in sequences]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> int | list[int | None] | None:
        if isinstance(tokens, str):
            return self._tokenizer.token_id(tokens)
        return list(map(self._tokenizer.token_id, tokens))

    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, Any]],
        tools: Sequence[JsonObject] | None = None,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **variables: Any,
    ) -> str | list[int]:
        prompt = self._chat.render(
            parse_conversation(conversation),
            tools=tools or (),
            variables=variables,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        return self.encode(prompt, add_special_tokens=False) if tokenize else str(prompt)


class Encoding(dict[str, Any]):
    """Programs read `input_ids` both as a key and as an attribute."""

    @property
    def input_ids(self) -> Any:
        return self["input_ids"]
