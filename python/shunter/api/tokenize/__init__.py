"""vLLM's API for converting between text and token ids."""

from shunter.api.neutral.adapter import Api, QueryRoute
from shunter.api.tokenize.request import DetokenizeRequest, TokenizeRequest

API = Api(
    routes=[
        QueryRoute("/tokenize", TokenizeRequest.parse),
        QueryRoute("/detokenize", DetokenizeRequest.parse),
    ]
)
