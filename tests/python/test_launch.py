"""A node's place, from each launcher's variables."""

import pytest

from shunter import InvalidInput
from shunter.generation.launch import Launch, find_launch

TORCHRUN = {
    "WORLD_SIZE": "4",
    "RANK": "3",
    "LOCAL_WORLD_SIZE": "1",
    "MASTER_ADDR": "head",
    "MASTER_PORT": "7000",
}
OPEN_MPI = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}
SRUN = {"SLURM_STEP_NUM_TASKS": "3", "SLURM_PROCID": "2", "SLURM_STEP_NODELIST": "gpu[08-09,15]"}
LWS = {"LWS_GROUP_SIZE": "2", "LWS_WORKER_INDEX": "0", "LWS_LEADER_ADDRESS": "kimi-0.kimi.default"}


@pytest.mark.parametrize(
    ("environment", "launch"),
    [
        ({}, Launch()),
        (TORCHRUN, Launch(4, 3, "head", 7001)),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "4"}, Launch(4, 3, "127.0.0.1", 7001)),
        (OPEN_MPI | {"MASTER_ADDR": "head"}, Launch(2, 1, "head")),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, Launch(2, 1)),
        (SRUN, Launch(3, 2, "gpu08")),
        (SRUN | {"PMI_SIZE": "3", "PMI_RANK": "2"}, Launch(3, 2, "gpu08")),
        (SRUN | {"SLURM_STEP_NODELIST": "r[1-2]n[03,07],login"}, Launch(3, 2, "r1n03")),
        (SRUN | {"SLURM_STEP_NODELIST": "a,b[1-2]"}, Launch(3, 2, "a")),
        (SRUN | TORCHRUN, Launch(4, 3, "head", 7001)),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, Launch()),  # A batch script, outside srun.
        (LWS, Launch(2, 0, "kimi-0.kimi.default")),
        (LWS | {"WORLD_SIZE": "1", "RANK": "0"}, Launch(2, 0, "kimi-0.kimi.default")),
    ],
)
def test_the_environment_is_read(environment, launch):
    assert find_launch(environment) == launch


def test_flags_overrule_it():
    assert find_launch(SRUN, nnodes=1) == Launch()
    assert find_launch(TORCHRUN, master_addr="10.0.0.1", master_port=9) == Launch(4, 3, "10.0.0.1", 9)
    assert find_launch({}, nnodes=2, node_rank=1) == Launch(2, 1)


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (OPEN_MPI, "2 nodes, but not where node 0 is.*--master-addr"),
        (SRUN | {"SLURM_PROCID": "x"}, "SLURM_PROCID must be"),
    ],
)
def test_what_it_lacks_is_named(environment, message):
    with pytest.raises(InvalidInput, match=message):
        find_launch(environment)
