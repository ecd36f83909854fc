"""The commands that start a deployment, on hosts named host0, host1 and so on."""

import shlex
from dataclasses import dataclass, field

import msgspec

from shunter._core import Role
from shunter.plan.search.planner import Deployment, Plan
from shunter.plan.search.scenario import Settings
from shunter.plan.search.server import OperatingPoint

FIRST_PORT = 8000
FIRST_REPLICA_PORT = 8100
PRESET_PLACEHOLDER = "MODEL"


@dataclass(frozen=True)
class Command:
    host: str
    arguments: list[str]
    environment: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return shlex.join([*(f"{name}={value}" for name, value in self.environment.items()), *self.arguments])


def hosts_of(plan: Plan, deployment: Deployment) -> int:
    return -(-deployment.gpus // plan.scenario.cluster.gpu.per_host)


def commands_for(plan: Plan, deployment: Deployment) -> list[Command]:
    """Gives each process a command. The largest servers go first, so no small one straddles two hosts."""
    per_host, remote = plan.scenario.cluster.gpu.per_host, hosts_of(plan, deployment) > 1
    commands: list[Command] = []
    urls: list[str] = []
    first_gpu = 0
    for point, count in sorted(deployment.groups, key=lambda group: -group[0].gpus):
        common = _serve(plan, point)
        for _ in range(count):
            host, slot = divmod(first_gpu, per_host)
            port = (FIRST_REPLICA_PORT if deployment.is_disaggregated else FIRST_PORT) + slot
            listen = ["--host", "0.0.0.0"] if remote and deployment.is_disaggregated else []
            commands += _processes([*common, *listen, "--port", str(port)], first_gpu, point.gpus, per_host)
            urls += [
                f"--{point.limits.role.name}",
                f"http://{f'host{host}' if remote else '127.0.0.1'}:{port}",
            ]
            first_gpu += point.gpus
    if deployment.is_disaggregated:
        commands.append(Command("host0", ["shunter", "route", *urls]))
    return commands


def _processes(arguments: list[str], first_gpu: int, gpus: int, per_host: int) -> list[Command]:
    host, slot = divmod(first_gpu, per_host)
    if gpus < per_host:
        devices = ",".join(map(str, range(slot, slot + gpus)))
        return [Command(f"host{host}", arguments, {"CUDA_VISIBLE_DEVICES": devices})]
    if gpus == per_host:
        return [Command(f"host{host}", arguments)]
    nodes = ["--nnodes", str(gpus // per_host), "--master-addr", f"host{host}", "--node-rank"]
    return [
        Command(f"host{host + node}", [*arguments, *nodes, str(node)]) for node in range(gpus // per_host)
    ]


def _serve(plan: Plan, point: OperatingPoint) -> list[str]:
    model, cluster, limits = plan.scenario.model, plan.scenario.cluster, point.limits
    server, has_role = plan.server_of(point), limits.role != Role.both
    flags: dict[str, object] = {
        "--role": limits.role.name if has_role else None,
        "-tp": point.layout.tensor_parallel_size,
        "-dp": point.layout.data_parallel_size,
        "--max-num-seqs": limits.sequences,
        "--max-num-batched-tokens": None if limits.role == Role.decode else limits.step_tokens,
        "--transport": cluster.network.transport if has_role or server.uses_network else None,
        "--ranks-per-node": cluster.node_size(point.gpus) if server.uses_network else None,
        "--dbo-decode-token-threshold": server.dbo_threshold(limits.sequences)
        if limits.micro_batched
        else None,
    }
    flags |= _chosen(plan.scenario.settings)
    # A name that starts with a dash would pass for a flag.
    name = f"./{model.name}" if model.name.startswith("-") else model.name
    arguments = ["shunter", "serve", PRESET_PLACEHOLDER if model.is_preset else name]
    arguments += [word for flag, value in flags.items() if value is not None for word in (flag, str(value))]
    if server.uses_network and limits.role != Role.prefill:
        arguments.append("--enable-dbo" if limits.micro_batched else "--no-enable-dbo")
    return arguments


def _chosen(settings: Settings) -> dict[str, object]:
    """The flags for the settings that differ from the defaults."""
    names = ("quantization", "kv_cache_dtype", "gpu_memory_utilization")
    flags: dict[str, object] = {
        f"--{name.replace('_', '-')}": getattr(settings, name)
        for name in names
        if getattr(settings, name) != getattr(Settings, name)
    }
    if settings.speculation:
        stated = {
            key: value
            for key, value in msgspec.to_builtins(settings.speculation).items()
            if value is not None
        }
        flags["--speculative-config"] = msgspec.json.encode(stated).decode()
    return flags
