"""The bodies of /tokenize and /detokenize, and their replies."""

from shunter.api.neutral.request import Conversation
from shunter.api.openai.logprobs import token_name
from shunter.api.openai.request import OpenAIRequest
from shunter.generation.model import Model
from shunter.http.errors import ApiError
from shunter.text.detokenizer import Detokenizer
from shunter.text.messages import JsonObject, Message
from shunter.text.tokenizer import GuardedText

MAX_TOKENS = 2**20  # This exceeds the context, since clients count a text to learn whether it fits.


class TokenizeRequest(OpenAIRequest, kw_only=True):
    prompt: str | None = None
    messages: list[Message] | None = None
    tools: list[JsonObject] | None = None
    chat_template_kwargs: JsonObject | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None

    def answer(self, model: Model) -> JsonObject:
        tokenizer = model.require_tokenizer("/tokenize")
        text: str | GuardedText
        if self.prompt is not None and self.messages is None:
            text, special = self.prompt, self.add_special_tokens is not False
        elif self.messages is not None and self.prompt is None:
            special = bool(self.add_special_tokens)
            text = Conversation(
                messages=self.messages,
                tools=self.tools or (),
                template_variables=self.chat_template_kwargs,
                add_generation_prompt=self.add_generation_prompt is not False,
                continue_final_message=bool(self.continue_final_message),
                reasoning_effort=self.reasoning_effort,
            ).render(model)
        else:
            raise ApiError(400, "give either prompt or messages", param="prompt")
        tokens = tokenizer.encode(text, limit=MAX_TOKENS, limit_name="the limit", add_special_tokens=special)
        _check_count(tokens)
        return {
            "count": len(tokens),
            "max_model_len": model.info.max_model_len,
            "tokens": tokens,
            "token_strs": [token_name(one, tokenizer) for one in tokens] if self.return_token_strs else None,
        }


class DetokenizeRequest(OpenAIRequest, kw_only=True):
    tokens: list[int]

    def answer(self, model: Model) -> JsonObject:
        detokenizer = Detokenizer(model.require_tokenizer("/detokenize"), skip_special_tokens=False)
        _check_count(self.tokens)
        model.check_ids("tokens", self.tokens)
        return {"prompt": "".join(map(detokenizer.push, self.tokens)) + detokenizer.flush()}


def _check_count(tokens: list[int]) -> None:
    if len(tokens) > MAX_TOKENS:
        raise ApiError(400, f"there are {len(tokens)} tokens, but the limit is {MAX_TOKENS}")
