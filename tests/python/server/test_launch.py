"""A node's place, from each launcher's variables."""

from dataclasses import replace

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
MPICH = {"PMI_SIZE": "3", "PMI_RANK": "2"}
STEP = {"SLURM_JOB_ID": "71", "SLURM_STEP_ID": "0"}


@pytest.mark.parametrize(
    ("environment", "launch"),
    [
        ({}, Launch()),
        (TORCHRUN, Launch(4, 3, "head", 7001)),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "4"}, Launch(4, 3, "127.0.0.1", 7001)),
        (OPEN_MPI | {"MASTER_ADDR": "head"}, Launch(2, 1, "head")),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, Launch(2, 1)),
        (SRUN, Launch(3, 2, "gpu08")),
        (SRUN | MPICH, Launch(3, 2, "gpu08")),
        (SRUN | {"SLURM_STEP_NODELIST": "r[1-2]n[03,07],login"}, Launch(3, 2, "r1n03")),
        (SRUN | {"SLURM_STEP_NODELIST": "a,b[1-2]"}, Launch(3, 2, "a")),
        (SRUN | TORCHRUN, Launch(4, 3, "head", 7001)),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, Launch()),  # A batch script, outside srun.
        (LWS, Launch(2, 0, "kimi-0.kimi.default")),
        (LWS | {"WORLD_SIZE": "1", "RANK": "0"}, Launch(2, 0, "kimi-0.kimi.default")),
    ],
)
def test_the_environment_is_read(environment, launch):
    assert replace(find_launch(environment), cluster_secret="") == launch


def key_of(environment, **flags):
    return find_launch(environment, master_addr="head", **flags).cluster_secret


@pytest.mark.parametrize("secret", [None, "shared by all replicas"])
@pytest.mark.parametrize(
    ("environment", "other_job"),
    [
        (TORCHRUN | {"TORCHELASTIC_RUN_ID": "a"}, {"TORCHELASTIC_RUN_ID": "b"}),
        (OPEN_MPI | {"PMIX_NAMESPACE": "prterun-head-7@1"}, {"PMIX_NAMESPACE": "prterun-head-8@1"}),
        (OPEN_MPI | {"PMIX_NAMESPACE": "1322844161"}, {"OMPI_MCA_orte_precondition_transports": "e2cc-0da7"}),
        (MPICH | {"I_MPI_HYDRA_UUID": "9d26"}, {"I_MPI_HYDRA_UUID": "9d27"}),
        (SRUN | STEP, {"SLURM_JOB_ID": "72"}),
        (SRUN | STEP | MPICH, {"SLURM_STEP_ID": "1"}),
        (SRUN | STEP | TORCHRUN | {"WORLD_SIZE": "3", "TORCHELASTIC_RUN_ID": "none"}, {"SLURM_JOB_ID": "72"}),
        (LWS, {"LWS_LEADER_ADDRESS": "kimi-1.kimi.default"}),
    ],
)
def test_the_nodes_of_one_job_share_a_key_that_no_other_job_has(environment, other_job, secret):
    ranks = {"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "LWS_WORKER_INDEX"}
    other_node = environment | dict.fromkeys(ranks & environment.keys(), "5")
    key = key_of(environment, cluster_secret=secret)
    assert key == key_of(other_node, cluster_secret=secret)
    assert key not in ("", key_of(environment | other_job, cluster_secret=secret))
    assert key != key_of(environment, cluster_secret="another")


def test_what_is_constant_or_differs_between_nodes_names_no_job():
    assert key_of(TORCHRUN | {"TORCHELASTIC_RUN_ID": "none"}) == key_of(MPICH) == ""
    assert key_of(MPICH, cluster_secret="hush") == "hush"
    assert key_of(SRUN | STEP, nnodes=6) == ""  # Other steps start the other nodes.
    # Within Slurm, mpirun starts its first node itself and the others through srun.
    mpirun = OPEN_MPI | {"PMIX_NAMESPACE": "1"}
    assert key_of(mpirun) == key_of(mpirun | SRUN | STEP | {"SLURM_STEP_NUM_TASKS": "2"})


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
