"""Agent frameworks on their defaults, against the trained model. scripts/test-frameworks runs this."""

import asyncio
import os

import agents
import langchain.agents
import litellm
import pydantic
import pydantic_ai
import pytest
from langchain.chat_models import init_chat_model
from langchain_core.exceptions import ContextOverflowError

from tool_loops import FORECAST, QUESTION, SYSTEM

pytestmark = pytest.mark.timeout(1200)  # The first run downloads the model.

CAPITAL_QUESTION = "What is the capital of France?"
TOO_LONG = [{"role": "user", "content": "rain or sun? " * 1000}]
LANGCHAIN_MODELS = {
    "chat": lambda: init_chat_model("openai:m"),
    "responses": lambda: init_chat_model("openai:m", use_responses_api=True),
    "messages": lambda: init_chat_model("anthropic:m"),
}


class Capital(pydantic.BaseModel):
    country: str
    city: str


@pytest.fixture(scope="module")
def loop():
    """openai-agents keeps its connections between runs, so all must share an event loop."""
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture
def weather():
    """A tool that must be called once, for Oslo."""
    cities = []

    def weather(city: str) -> str:
        """The weather in a city."""
        cities.append(city)
        return FORECAST

    yield weather
    assert cities == ["Oslo"]


@pytest.mark.parametrize("stream", [False, True])
def test_openai_agents_completes_a_tool_loop(loop, weather, stream):
    async def run():
        if not stream:
            return await agents.Runner.run(agent, QUESTION)
        result = agents.Runner.run_streamed(agent, QUESTION)
        assert "run_item_stream_event" in [event.type async for event in result.stream_events()]
        return result

    agent = agents.Agent("forecaster", instructions=SYSTEM, model="m", tools=[agents.function_tool(weather)])
    assert "17" in loop.run(run()).final_output


def test_openai_agents_fills_in_a_schema(loop):
    agent = agents.Agent("atlas", instructions="Answer in JSON.", model="m", output_type=Capital)
    assert loop.run(agents.Runner.run(agent, CAPITAL_QUESTION)).final_output.city == "Paris"


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
@pytest.mark.parametrize("stream", [False, True])
def test_pydantic_ai_completes_a_tool_loop(loop, weather, provider, stream):
    async def run():
        if not stream:
            return await agent.run(QUESTION)
        async with agent.run_stream_events(QUESTION) as events:
            return [event async for event in events][-1].result

    agent = pydantic_ai.Agent(f"{provider}:m", instructions=SYSTEM, tools=[weather])
    assert "17" in loop.run(run()).output


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_pydantic_ai_fills_in_a_schema(loop, provider):
    agent = pydantic_ai.Agent(f"{provider}:m", instructions=SYSTEM, output_type=Capital)
    assert loop.run(agent.run(CAPITAL_QUESTION)).output.city == "Paris"


@pytest.mark.parametrize("api", LANGCHAIN_MODELS)
@pytest.mark.parametrize("stream", [False, True])
def test_langchain_completes_a_tool_loop(weather, api, stream):
    agent = langchain.agents.create_agent(LANGCHAIN_MODELS[api](), [weather], system_prompt=SYSTEM)
    state = {"messages": [{"role": "user", "content": QUESTION}]}
    if stream:
        assert "17" in "".join(
            chunk.text for chunk, _ in agent.stream(state, stream_mode="messages") if chunk.type != "tool"
        )
    else:
        assert "17" in agent.invoke(state)["messages"][-1].text


@pytest.mark.parametrize("api", LANGCHAIN_MODELS)
def test_langchain_recognises_a_context_overflow(api):
    model = LANGCHAIN_MODELS[api]()
    with pytest.raises(ContextOverflowError):
        model.invoke(TOO_LONG)
    with pytest.raises(ContextOverflowError):
        list(model.stream(TOO_LONG))


@pytest.mark.parametrize(
    ("provider", "variable"),
    [
        ("openai", "OPENAI"),
        ("openai/responses", "OPENAI"),
        ("hosted_vllm", "OPENAI"),
        ("anthropic", "ANTHROPIC"),
    ],
)
def test_litellm_recognises_a_context_overflow(provider, variable):
    address = {"api_base": os.environ[f"{variable}_BASE_URL"], "api_key": os.environ[f"{variable}_API_KEY"]}
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(f"{provider}/m", TOO_LONG, **address)
