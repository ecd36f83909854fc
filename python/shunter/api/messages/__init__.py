"""Anthropic's Messages API."""

from shunter.api.messages.errors import ANTHROPIC_ERRORS
from shunter.api.messages.request import CountTokensRequest, MessagesRequest
from shunter.api.neutral.adapter import Api, GenerationRoute, QueryRoute

API = Api(
    routes=[
        GenerationRoute("/v1/messages", MessagesRequest.parse),
        QueryRoute("/v1/messages/count_tokens", CountTokensRequest.parse),
    ],
    errors=ANTHROPIC_ERRORS,
    key_header="X-Api-Key",
)
