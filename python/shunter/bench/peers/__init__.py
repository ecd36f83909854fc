"""Other libraries, timed on the same shapes and in the same way. All need PyTorch, so they load on demand."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec

from shunter._core import InvalidInput
from shunter.bench.ops.exchange import Exchange, Figures
from shunter.bench.ops.kernels import Attention, Experts
from shunter.bench.report import Machine, Peer, Result
from shunter.bench.workloads import Workload
from shunter.model_info.facts import Config


def require(package: str) -> None:
    if find_spec(package) is None:
        raise InvalidInput(f"--peers times {package}, which is not installed")


def beside_peers(case: Attention | Experts | Exchange, machine: Machine) -> Result | Figures:
    require("torch")
    from shunter.bench.peers import attention, exchange, experts

    if isinstance(case, Attention) and case.new_tokens not in (1, case.context):
        raise InvalidInput(
            f"the peer takes 1 new token or the whole context of {case.context}, not {case.new_tokens}"
        )
    if isinstance(case, Experts) and case.skew:
        raise InvalidInput("the peers give every expert the same number of rows, so leave out --skew")
    result = case.measure(machine)
    if isinstance(result, Figures):
        return result
    match case:
        case Attention():
            peers = attention.time_peers(case, machine.device)
        case Experts():
            peers = experts.time_peers(case, machine.device)
        case Exchange():
            peers = exchange.time_peers(case, machine.device)
    return replace(result, peers=tuple(peers))


def model_peers(config: Config, workloads: Sequence[Workload], device: str) -> dict[Workload, Peer]:
    require("torch")
    require("transformers")
    from shunter.bench.peers import engine

    return engine.time_peers(config, workloads, device)
