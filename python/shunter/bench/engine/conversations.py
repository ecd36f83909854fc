"""Conversations that outgrow the device's cache, served with and without the host tier."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from shunter.bench.engine.http import apply_workload
from shunter.bench.engine.server_process import listening, serving
from shunter.bench.report import CheckFailed, Machine
from shunter.bench.serve.summary import GroupSummary
from shunter.bench.serve.workload import PromptFormat, Workload
from shunter.model_info.facts import Config, ModelInfo, as_folder

OVERSUBSCRIPTION = 4  # The conversations total this many times what the devices' caches hold.
DECODERS = 2
# The host tier has room for every conversation's pages and for these, and a quarter more.
SNAPSHOTS_PER_CONVERSATION = 4


@dataclass(frozen=True)
class ConversationsResult:
    device: str
    with_tier: GroupSummary
    without_tier: GroupSummary

    @property
    def figures(self) -> dict[str, float]:
        figures = {"throughput_gain": self.with_tier.output_throughput / self.without_tier.output_throughput}
        for suffix, run in (("", self.with_tier), ("_without_tier", self.without_tier)):
            first_token = run.latency_ms["ttft"]
            figures[f"hit_rate{suffix}"] = run.hit_rate or 0
            figures[f"tokens_per_second{suffix}"] = run.output_throughput
            figures[f"median_ms_to_first_token{suffix}"] = first_token.p50 if first_token else 0
        return {name: round(value, 3) for name, value in figures.items()}

    def as_json(self, case: str) -> str:
        us = round(1e6 / self.with_tier.output_throughput, 2)  # For each output token.
        return json.dumps({"case": case, "us": us, "device": self.device} | self.figures)

    def as_text(self, case: str) -> str:
        lines = [f"  {name.replace('_', ' '):<38}{value:12,.3f}" for name, value in self.figures.items()]
        return "\n".join([f"{case} on {self.device}", *lines])


@dataclass(frozen=True)
class Conversations:
    """All conversations are open at once and take turns, which is the worst order for an LRU cache."""

    count: int
    turns: int
    first_len: int
    turn_len: int
    answer_len: int
    concurrency: int
    routed: bool = False  # Two decoders divide the cache, and a prefiller has as much as one of them.

    @property
    def final_len(self) -> int:
        return self.first_len + (self.turns - 1) * self.turn_len + self.turns * self.answer_len

    def measure(self, machine: Machine, config: Config) -> ConversationsResult:
        return ConversationsResult(machine.name, *self.replay(config, machine.device, (True, False)))

    def replay(self, config: Config, device: str, tiers: tuple[bool, ...]) -> list[GroupSummary]:
        """Starts a deployment with or without a host tier for each of `tiers`, and loads them in turn."""
        model = ModelInfo.of(config)
        workload = Workload(
            num_prompts=self.count,
            num_turns=self.turns,
            input_len=self.first_len,
            turn_input_len=self.turn_len,
            output_len=self.answer_len,
            max_concurrency=self.concurrency,
            prompt_format=PromptFormat.IDS,
            vocab_size=model.shape.vocabulary,
        )
        with as_folder(config) as folder, ExitStack() as stack:
            with ThreadPoolExecutor() as threads:
                deployments = (self._deployed(folder, self._flags(model, device, tier)) for tier in tiers)
                urls = list(threads.map(stack.enter_context, deployments))
            runs = [apply_workload(url, workload, return_token_ids=True) for url in urls]
        for run in runs:
            if run.completed != self.count * self.turns:
                raise CheckFailed(f"{run.completed} of {self.count * self.turns} turns ended: {run.failures}")
        return runs

    def _flags(self, model: ModelInfo, device: str, tier: bool) -> dict[str, object]:
        page_bytes = self.count * self.final_len * model.kv_bytes_per_token
        tier_bytes = 1.25 * (page_bytes + self.count * SNAPSHOTS_PER_CONVERSATION * model.state_bytes)
        return {
            "device": device,
            "max-model-len": self.final_len,
            "kv-cache-memory-bytes": int(page_bytes / OVERSUBSCRIPTION / (DECODERS if self.routed else 1)),
            "kv-offloading-size": tier_bytes / 2**30 if tier else 0,
            "api-server-count": 1,
        }

    @contextmanager
    def _deployed(self, folder: Path, flags: dict[str, object]) -> Iterator[str]:
        if not self.routed:
            with serving(folder, flags) as server:
                yield server.url
            return
        with ExitStack() as stack:
            with ThreadPoolExecutor() as threads:
                roles = ["prefill", *["decode"] * DECODERS]
                servers = (serving(folder, flags | {"transport": "tcp", "role": role}) for role in roles)
                replicas = list(threads.map(stack.enter_context, servers))
            listed = [f"--{role}={replica.url}" for role, replica in zip(roles, replicas, strict=True)]
            yield stack.enter_context(listening(["route", *listed], {"api-server-count": 1})).url
