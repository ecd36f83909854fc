"""Answer several questions at once, with no server: python examples/batch.py [MODEL]"""

import sys

from shunter import LLM, SamplingParams

QUESTIONS = ["What does a shunting engine do?", "Name three rivers.", "Why is the sky blue?"]

model = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
with LLM(model, max_model_len=1024) as llm:
    conversations = [[{"role": "user", "content": question}] for question in QUESTIONS]
    results = llm.chat(conversations, SamplingParams(temperature=0, max_tokens=80))

for question, result in zip(QUESTIONS, results, strict=True):
    print(f"{question}\n{result.outputs[0].text}\n")
