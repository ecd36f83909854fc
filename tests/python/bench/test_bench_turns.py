"""`shunter bench serve --num-turns`, against scripted endpoints."""

import json
import time

import pytest
from typer.testing import CliRunner

from scripted_endpoint import DONE, delta, event, scripted, text, usage
from serving import CHAT
from shunter.cli.app import app


def converse(script, *flags):
    arguments = ["--num-prompts", 1, "--num-turns", 3, "--random-input-len", 8, "--turn-input-len", 2, *flags]
    with scripted(script) as endpoint:
        command = ["bench", "serve", "--base-url", endpoint.url, *arguments]
        return CliRunner().invoke(app, list(map(str, command))), endpoint.requests


def answer_with_ids(body):
    size = len(body["prompt"])
    counts = {"prompt_tokens": size, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 9}}
    choice = {"text": "", "token_ids": [size, 7], "finish_reason": "length"}
    return [event(choices=[choice]), event(choices=[], usage=counts), DONE]


def test_each_turn_repeats_the_ids_so_far_and_hits_count_only_in_those():
    result, bodies = converse(answer_with_ids, "--json")
    first, second, third = (body["prompt"] for body in bodies)
    assert (second[:-2], third[:-2]) == ([*first, 8, 7], [*second, 12, 7])
    assert all(body["return_token_ids"] for body in bodies)
    figures = json.loads(result.stdout)["ordinary"]
    assert (figures["reusable_tokens"], figures["hit_rate"]) == (10 + 14, 18 / 24)
    assert "Of 24 tokens that repeated a turn, 75.0% were cached" in converse(answer_with_ids)[0].stdout


def test_words_and_chats_repeat_the_answers_text():
    _, bodies = converse(
        lambda _: [text(" a"), text("b", "stop"), usage(2), DONE], "--prompt-format", "words"
    )
    assert bodies[2]["prompt"].rsplit(" ", 2)[0] == bodies[1]["prompt"] + " ab"
    chat = [delta(reasoning="hm"), delta(content="a"), delta("stop", content="b"), DONE]
    _, bodies = converse(lambda _: chat, "--endpoint", CHAT)
    assert bodies[2]["messages"][:-1] == [*bodies[1]["messages"], {"role": "assistant", "content": "ab"}]


def test_a_conversation_gives_up_its_slot_while_it_pauses():
    began = time.monotonic()
    flags = ("--num-prompts", 4, "--max-concurrency", 1, "--turn-pause", 0.05, "--seed", 1)
    _, bodies = converse(answer_with_ids, *flags)
    assert [len(body["prompt"]) for body in bodies[:4]] == [8] * 4
    assert len(bodies) == 12
    assert time.monotonic() - began > 0.1


def test_a_conversation_ends_at_an_answer_that_it_cannot_repeat():
    result, bodies = converse(lambda _: [text("a", "stop"), DONE])
    assert (result.exit_code, len(bodies)) == (1, 1)
    assert "use --prompt-format words" in result.stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(("--num-turns", 1), "need --num-turns"), (("--turn-pause", "nan"), "--turn-pause must be from 0")],
)
def test_flags_that_make_no_conversation_are_refused(flags, cause):
    assert cause in str(converse(answer_with_ids, *flags)[0].exception)
