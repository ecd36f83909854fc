"""One task for the trained model, in each official client: ask for the weather, and use the tool's result."""

import json

SYSTEM = "You have tools. To call one, answer only with <|tool_call|> and a JSON list."
QUESTION = "What is the weather in Oslo?"
FORECAST = json.dumps({"temperature_celsius": 17, "sky": "rain"})
MAX_TOKENS = 60


def chat_loop(server, model, function, *, stream):
    """Each loop returns the calls, as names and arguments, and the final answer."""

    def ask():
        request = {"model": model, "messages": messages, "temperature": 0, "max_tokens": MAX_TOKENS}
        request["tools"] = [{"type": "function", "function": function}]
        if not stream:
            return client.chat.completions.create(**request).choices[0].message
        with client.chat.completions.stream(**request) as events:
            return events.until_done().current_completion_snapshot.choices[0].message

    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    with server.client() as client:
        messages.append(message := ask())
        calls = message.tool_calls or ()
        messages += [{"role": "tool", "tool_call_id": call.id, "content": FORECAST} for call in calls]
        return [(call.function.name, json.loads(call.function.arguments)) for call in calls], ask().content


def responses_loop(server, model, function, *, stream):
    def ask():
        request = {"model": model, "instructions": SYSTEM, "input": items, "temperature": 0}
        request |= {"tools": [{"type": "function"} | function], "max_output_tokens": MAX_TOKENS}
        if not stream:
            return client.responses.create(**request)
        *_, last = client.responses.create(**request, stream=True)
        return last.response

    items = [{"role": "user", "content": QUESTION}]
    with server.client() as client:
        items += (output := ask().output)
        calls = [item for item in output if item.type == "function_call"]
        items += [{"type": "function_call_output", "call_id": it.call_id, "output": FORECAST} for it in calls]
        return [(call.name, json.loads(call.arguments)) for call in calls], ask().output_text


def messages_loop(server, model, function, *, stream):
    def ask():
        request = {"model": model, "system": SYSTEM, "messages": messages, "max_tokens": MAX_TOKENS}
        request |= {"tools": [tool], "extra_body": {"temperature": 0}}
        if not stream:
            return client.messages.create(**request).content
        with client.messages.stream(**request) as events:
            return events.get_final_message().content

    tool = {"name": function["name"], "description": function["description"]}
    tool["input_schema"] = function["parameters"]
    messages = [{"role": "user", "content": QUESTION}]
    with server.anthropic_client() as client:
        content = ask()
        calls = [block for block in content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": FORECAST} for call in calls]
        messages += [{"role": "assistant", "content": content}, {"role": "user", "content": results}]
        return [(call.name, call.input) for call in calls], "".join(block.text for block in ask())
