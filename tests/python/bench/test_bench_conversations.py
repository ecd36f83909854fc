"""The suite's cases for conversations that outgrow the cache, on tiny models and the CPU."""

import json
from dataclasses import replace

import pytest

from checkpoints import family_config
from shunter.bench.engine.conversations import Conversations
from shunter.bench.report import Machine

TURNS = Conversations(count=16, turns=3, first_len=1300, turn_len=40, answer_len=30, concurrency=2)
SMALL = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 64, "vocab_size": 256}
SMALL["max_position_embeddings"] = 2048
CONFIGS = {
    "qwen3": family_config("qwen3", num_attention_heads=1, num_key_value_heads=1, **SMALL),
    "qwen3_5": family_config(
        "qwen3_5",
        num_attention_heads=1,
        num_key_value_heads=1,
        linear_num_value_heads=1,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        **SMALL,
    ),
}


@pytest.mark.parametrize("family", CONFIGS)
def test_one_server_hits_nine_tenths_only_with_the_host_tier(family):
    row = json.loads(TURNS.measure(Machine("cpu", "a CPU", 1), CONFIGS[family]).as_json("case"))
    assert row["hit_rate"] >= 0.9
    assert row["hit_rate_without_tier"] < 0.3


@pytest.mark.parametrize("family", CONFIGS)
def test_two_decoders_behind_a_router_hit_nine_tenths(family):
    [run] = replace(TURNS, routed=True).replay(CONFIGS[family], "cpu", (True,))
    assert run.hit_rate >= 0.9
