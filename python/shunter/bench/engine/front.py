"""How many chat tokens a second the front processes stream, from a model too small to be the limit."""

import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import tokenizers

from shunter import _core
from shunter.bench.driver import TIMEOUT_SECONDS
from shunter.bench.engine.server_process import ServerProcess, listening, metric, serving
from shunter.bench.engine.stream_clients import read_streams
from shunter.bench.report import CheckFailed, Machine
from shunter.model_info.facts import as_folder
from shunter.model_info.presets import NARROW_HEAD_DIM, NARROW_MODEL, NARROW_VOCABULARY

CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}w0"
PROMPT_ROOM = 16
ENGINE_TOKENS = 100  # The engine alone makes this many for each stream, to show that it is not the limit.


@dataclass(frozen=True)
class FrontResult:
    device: str
    seconds: float  # For each token, from the first connection to the end of the last stream.
    details: dict[str, float]

    def as_json(self, case: str) -> str:
        row = {"case": case, "us": round(self.seconds * 1e6, 3), "device": self.device}
        return json.dumps(row | {"tokens_per_second": round(1 / self.seconds)} | self.details)

    def as_text(self, case: str) -> str:
        notes = ", ".join(f"{name.replace('_', ' ')} {value:,}" for name, value in self.details.items())
        time_line = f"  time   {self.seconds * 1e6:12,.2f} us  {1 / self.seconds:,.0f} tokens/s"
        return f"{case} on {self.device}\n{time_line}\n  check  every stream is whole; {notes}"


@dataclass(frozen=True)
class FrontStreams:
    """The servers, their engines and the clients share the cores that this process may use."""

    streams: int
    tokens: int
    processes: int | None = None  # By default, five for each eight cores.
    routed: bool = False  # A router and its decoder each get half of the processes.

    def measure(self, machine: Machine) -> FrontResult:
        cores = _core.usable_cores()
        processes, clients = self.processes or max(2, cores * 5 // 8), max(1, cores // 4)
        with tiny_chat_model() as folder:
            engine_rate = self._engine_rate(folder, machine.device)
            with self._deployed(folder, machine.device, processes) as (entry, server):
                before = server.cpu_seconds() | entry.cpu_seconds()
                outcome = read_streams(entry.url, self.streams, self.tokens, clients)
                fronts = _cpu_seconds_since(before, server)
                routers = _cpu_seconds_since(before, entry) if self.routed else {}
                counted = metric(server.url, "generation_tokens_total")
                steps = metric(server.url, "steps_total")
        total, seconds = self.streams * self.tokens, outcome.ended - outcome.began
        # A single front process is the engine's own.
        engine_seconds = fronts.pop(server.pid) if len(fronts) > 1 else 0
        if counted != total:
            raise CheckFailed(f"the server's metrics count {counted:,.0f} tokens, but {total:,} came")
        details = {
            "streams": self.streams,
            "cores": cores,
            "front_processes": processes,
            "client_processes": clients,
            "engine_tokens_per_second": round(engine_rate),
            "tokens_per_read": round(total / outcome.reads, 2),
            "tokens_per_step": round(total / steps),
            "connecting_seconds": round(outcome.connected - outcome.began, 2),
            "busiest_front_share": round(max((fronts | routers).values()) / seconds, 2),
        }
        spent = {"engine": engine_seconds, "front": sum(fronts.values()), "client": outcome.cpu_seconds}
        if self.routed:
            spent["router"] = sum(routers.values())
        details |= {f"{name}_cpu_us": round(part / total * 1e6, 3) for name, part in spent.items()}
        return FrontResult(machine.name, seconds / total, details)

    @contextmanager
    def _deployed(
        self, folder: Path, device: str, processes: int
    ) -> Iterator[tuple[ServerProcess, ServerProcess]]:
        """Yields the process that clients connect to, and the server that generates."""
        flags = {name.replace("_", "-"): value for name, value in self._settings(device).items()}
        if not self.routed:
            with serving(folder, flags | {"api-server-count": processes}) as server:
                yield server, server
            return
        half: dict[str, object] = {"api-server-count": max(processes // 2, 1)}
        with (
            serving(folder, flags | {"transport": "tcp", "role": "prefill"}) as prefiller,
            serving(folder, flags | {"transport": "tcp", "role": "decode"} | half) as decoder,
            listening(["route"], {"prefill": prefiller.url, "decode": decoder.url} | half) as router,
        ):
            yield router, decoder

    def _settings(self, device: str) -> dict[str, object]:
        """The engine's options."""
        length = self.tokens + PROMPT_ROOM
        # A token takes a key and a value in BF16, and a stream's last page is partly empty.
        cache_bytes = self.streams * (length + 128) * 2 * NARROW_HEAD_DIM * 2
        return {
            "device": device,
            "max_num_seqs": self.streams,
            "max_num_batched_tokens": max(2 * self.streams, 256),
            "max_model_len": length,
            "kv_cache_memory_bytes": cache_bytes,
        }

    def _engine_rate(self, folder: Path, device: str) -> float:
        options = _core.EngineOptions()
        for name, value in (self._settings(device) | {"model": str(folder), "load_format": "dummy"}).items():
            setattr(options, name, value)
        sampling = _core.SamplingParams()
        sampling.max_tokens = tokens = min(self.tokens, ENGINE_TOKENS)
        with closing(_core.Engine(options)) as engine:
            start, left = time.perf_counter(), self.streams * tokens
            engine.submit([_core.Request([1, 2, 3, 0], sampling)] * self.streams)
            while left:
                if not (outputs := engine.poll(TIMEOUT_SECONDS)):
                    raise CheckFailed(f"the engine made no token for {TIMEOUT_SECONDS} s")
                left -= len(outputs)
            return self.streams * tokens / (time.perf_counter() - start)


def _cpu_seconds_since(before: dict[int, float], server: ServerProcess) -> dict[int, float]:
    return {pid: seconds - before.get(pid, 0) for pid, seconds in server.cpu_seconds().items()}


@contextmanager
def tiny_chat_model() -> Iterator[Path]:
    """Yields a folder without weights. Its tokens are the words " w0", " w1" and so on."""
    with as_folder(NARROW_MODEL) as folder:
        # Byte-level tokenizers, which all the supported models have, spell a space as Ġ.
        words = {f"Ġw{token}": token for token in range(NARROW_VOCABULARY)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "Ġw0"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(replacement="Ġ")
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
        yield folder
