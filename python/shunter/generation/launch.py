"""A process's place among the nodes of one server, from flags or from its launcher's environment."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from shunter import _core
from shunter._core import InvalidInput

_DEFAULTS = _core.EngineOptions()


@dataclass(frozen=True)
class Launch:
    nnodes: int = _DEFAULTS.nnodes
    node_rank: int = _DEFAULTS.node_rank
    master_addr: str = _DEFAULTS.master_addr
    master_port: int = _DEFAULTS.master_port
    # The nodes prove to each other that they know this: the user's secret, the launcher's job name, or both.
    cluster_secret: str = field(default="", repr=False)
    # The remaining fields are the server's part in a disaggregated deployment.
    role: _core.Role = _DEFAULTS.role
    prefill_timeout_seconds: float = _DEFAULTS.prefill_timeout_seconds


@dataclass(frozen=True)
class _Launcher:
    """The names of a launcher's environment variables."""

    size: str
    rank: str
    local_size: str = ""  # This variable counts the processes on this host.
    hosts: str = ""  # This variable lists the hosts, with that of rank 0 first.
    job: tuple[str, ...] = ()  # These are the same on all nodes of a job, and differ between jobs.


# One launcher is often started by another, so the innermost come first.
_LAUNCHERS = (
    _Launcher("WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", job=("TORCHELASTIC_RUN_ID",)),  # torchrun
    _Launcher(
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        job=("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"),  # The second is a random key.
    ),
    # MPICH and Intel MPI. Only Intel's names the job.
    _Launcher("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", job=("I_MPI_HYDRA_UUID",)),
    # SLURM_NTASKS will not do, since a batch script has it too.
    _Launcher(
        "SLURM_STEP_NUM_TASKS",
        "SLURM_PROCID",
        hosts="SLURM_STEP_NODELIST",
        job=("SLURM_JOB_ID", "SLURM_STEP_ID"),
    ),
    _Launcher("LWS_GROUP_SIZE", "LWS_WORKER_INDEX", hosts="LWS_LEADER_ADDRESS", job=("LWS_LEADER_ADDRESS",)),
)
_UNNAMED = ("", "none")  # torchrun calls every job "none" unless it is given --rdzv-id.


def find_launch(
    environment: Mapping[str, str],
    *,
    nnodes: int | None = None,
    node_rank: int | None = None,
    master_addr: str | None = None,
    master_port: int | None = None,
    cluster_secret: str | None = None,
) -> Launch:
    """Each flag that is given overrules the environment."""

    def number(name: str) -> int:
        try:
            return int(environment[name])
        except ValueError:
            raise InvalidInput(f"{name} must be a whole number, but is {environment[name]!r}") from None

    present = [one for one in _LAUNCHERS if environment.get(one.size) and environment.get(one.rank)]
    # A launcher that started a single process, such as a lone srun around a pod's, is ignored.
    launcher = None if nnodes == 1 else next((one for one in present if number(one.size) != 1), None)
    if launcher is not None:
        nnodes = number(launcher.size) if nnodes is None else nnodes
        node_rank = number(launcher.rank) if node_rank is None else node_rank
        # srun sets PMI's variables too, so its hosts and its job count for any launcher that agrees with it.
        alike = [one for one in present if environment[one.size] == environment[launcher.size]]
        # The replicas of a deployment share one secret, so only the job's name tells their nodes apart. It
        # says nothing of nodes that this launcher did not start.
        if nnodes == number(launcher.size) and (job := _job_name(environment, alike)):
            cluster_secret = f"{cluster_secret or ''}\n{job}"
        if master_addr is None and environment.get(launcher.local_size) != environment[launcher.size]:
            hosts = next(filter(None, (environment.get(one.hosts) for one in alike)), "")
            master_addr = environment.get("MASTER_ADDR") or _first_host(hosts)
            if not master_addr:
                raise InvalidInput(
                    f"{launcher.size} says that there are {nnodes} nodes, but not where node 0 is:"
                    " give its address to all of them with --master-addr"
                )
        if master_port is None and environment.get("MASTER_PORT"):
            master_port = number("MASTER_PORT") + 1  # torchrun listens on the port itself.

    given = {"nnodes": nnodes, "node_rank": node_rank, "master_addr": master_addr, "master_port": master_port}
    given["cluster_secret"] = cluster_secret
    return Launch(**{name: value for name, value in given.items() if value is not None})  # type: ignore[arg-type]


def _job_name(environment: Mapping[str, str], launchers: list[_Launcher]) -> str:
    """The name from the innermost launcher that gives one: an outer one may have started only some nodes."""
    for launcher in launchers:
        if named := [name for name in launcher.job if environment.get(name, "") not in _UNNAMED]:
            return " ".join(f"{name}={environment[name]!a}" for name in named)
    return ""


def _first_host(hosts: str) -> str:
    """The first host of a list in Slurm's notation, such as gpu[08-11,15],login2."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", hosts).split(",")[0]
