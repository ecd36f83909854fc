"""Shunter serves mixture-of-experts language models."""

from shunter._core import Error, InvalidInput, Overloaded
from shunter.generation.llm import LLM, GenerationFailed
from shunter.generation.results import CompletionOutput, Logprob, RequestOutput
from shunter.generation.sampling import SamplingParams
from shunter.text.structured_outputs import StructuredOutputsParams

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "CompletionOutput",
    "Error",
    "GenerationFailed",
    "InvalidInput",
    "Logprob",
    "Overloaded",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]
