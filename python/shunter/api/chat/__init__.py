"""OpenAI's chat completions API, with vLLM's extra fields."""

from shunter.api.chat.request import ChatRequest
from shunter.api.neutral.adapter import Api, GenerationRoute

API = Api(routes=[GenerationRoute("/v1/chat/completions", ChatRequest.parse)])
