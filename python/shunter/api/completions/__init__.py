"""OpenAI's completions API, with vLLM's extra fields."""

from shunter.api.completions.request import CompletionRequest
from shunter.api.neutral.adapter import Api, GenerationRoute

API = Api(routes=[GenerationRoute("/v1/completions", CompletionRequest.parse)])
