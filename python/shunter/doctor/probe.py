"""One self-check, as a process of its own: a broken driver may crash it or hang it.

python -m shunter.doctor.probe NAME 'JSON ARGUMENTS'
"""

import json
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from shunter import _core
from shunter._core import quick_exit
from shunter.doctor import shapes
from shunter.doctor.node import Node, with_default_ranks
from shunter.generation.launch import Launch
from shunter.generation.options import EngineOptions

FORMATS = ("bf16", "fp8", "mxfp8", "mxfp4", "nvfp4", "int4")
KILL_SECONDS = 5

Facts = dict[str, Any]


def _gpus() -> Facts:
    if reason := _core.reason_for_cpu():  # This call raises where serving would stop.
        return {"gpus": [], "reason": reason}
    found = [_core.probe_gpu(gpu) for gpu in range(_core.gpu_count())]
    return {"gpus": [f"{gpu.name}, {gpu.nbytes / 2**30:.0f} GiB, {gpu.sms} SMs" for gpu in found]}


def _kernels(device: str) -> Facts:
    """Runs experts in every format, and on a GPU attention. Each checks itself against plain arithmetic."""
    tokens = 16 if device == "cuda" else 1  # The kernels are also timed, which takes a CPU seconds.
    for name in FORMATS:
        _core.measure_experts(device, experts=4, tokens_each=tokens, hidden=1024, inner=512, format=name)
    if device != "cuda":
        return {}
    attention = partial(_core.measure_attention, device, backend="")
    attention(sequences=3, context=300, new_tokens=1, heads=64, kv_heads=1, head_dim=512, rotated=64)
    # This prompt is long enough for cuDNN to take it.
    prompt = attention(
        sequences=1, context=4000, new_tokens=700, heads=32, kv_heads=4, head_dim=128, rotated=0
    )
    return {"attention": prompt.path}


def _sum(gpus: list[int], multicast: bool, as_hosts: bool) -> Facts:
    path = _core.probe_sum(gpus, multicast, as_hosts)
    return {"peer_memory": path.peer_memory, "multicast": path.multicast}


def _ranks_of_this_host(options: Facts) -> _core.ClusterNode:
    return Node(with_default_ranks(EngineOptions(**options), Launch()), Launch(), "a probe").native


def _collectives(options: Facts, on_gpus: bool) -> Facts:
    """Runs what a step does between ranks. Each call checks its output."""
    node = _ranks_of_this_host(options)
    size = shapes.summing_ranks(options["tensor_parallel_size"], node.form_group()[0]["ranks_per_node"])
    for shape in shapes.exchange_shapes(on_gpus).values():
        node.time_exchange(**asdict(shape))
    forms = [
        node.time_all_reduce(size, tokens, shapes.ALL_REDUCE_HIDDEN, norm)[0]["form"]
        for tokens in shapes.all_reduce_tokens(on_gpus)
        for norm in (False, True)
    ]
    node.close()
    return {"forms": list(dict.fromkeys(forms))}


def _handoff(options: Facts) -> Facts:
    node = _ranks_of_this_host(options)
    cache_bytes = node.time_handoff()[0]["cache_bytes"]
    node.close()
    return {"cache_bytes": cache_bytes}


def _peer_handoff(options: Facts) -> Facts:
    node = _ranks_of_this_host(options)
    obstacles = [rank["obstacle"] for rank in node.time_peer_handoff()]
    node.close()
    return {"obstacle": next(filter(None, obstacles), "")}


def _write(options: Facts, gpu: int | None) -> Facts:
    path = _core.probe_write(EngineOptions(**options).for_engine(Path()), gpu)
    return {"provider": path.provider, "nics": path.nics, "staged": path.staged}


def _gdrcopy(gpu: int) -> Facts:
    _core.probe_gdrcopy(gpu)
    return {}


PROBES: dict[str, Callable[..., Facts]] = {
    "gpus": _gpus,
    "kernels": _kernels,
    "sum": _sum,
    "collectives": _collectives,
    "write": _write,
    "handoff": _handoff,
    "peer_handoff": _peer_handoff,
    "gdrcopy": _gdrcopy,
}


@dataclass(frozen=True)
class Outcome:
    facts: Facts = field(default_factory=dict)
    error: str = ""  # This is empty if the check passed.
    last_log_line: str = ""  # This is the last line that the library wrote to stderr.


def run_probe(name: str, timeout: float, **arguments: object) -> Outcome:
    command = [sys.executable, "-P", "-m", __spec__.name, name, json.dumps(arguments)]
    child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, errors="replace")
    try:
        stdout, stderr = child.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        return Outcome(error=f"its check did not end within {timeout:g} s")
    finally:
        child.kill()
        # A child that is stuck in a driver outlives even SIGKILL.
        with suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=KILL_SECONDS)
    last_log_line = "".join(stderr.splitlines()[-1:]).removeprefix("shunter: ")
    if child.returncode != 0:
        return Outcome(error=f"its check ended with status {child.returncode}: {last_log_line}".rstrip(": "))
    return Outcome(**json.loads(stdout.splitlines()[-1]), last_log_line=last_log_line)


if __name__ == "__main__":
    try:
        print(json.dumps({"facts": PROBES[sys.argv[1]](**json.loads(sys.argv[2]))}))
    except _core.Error as error:
        print(json.dumps({"error": str(error)}), flush=True)
        quick_exit(0)  # A rank may be stuck in the driver, where an orderly exit would wait for it.
