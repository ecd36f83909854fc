"""deploy/ agrees with Shunter's flags and metrics."""

import json
import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import typer.main
from prometheus_client.parser import text_string_to_metric_families

from checkpoints import write_checkpoint
from manifests import build, find
from serving import WAIT_SECONDS, deploy, wait_for
from shunter.cli.app import app
from shunter.generation.speculation import parse_speculative_config
from shunter.router.replicas.addresses import parse_address

DEPLOY = Path(__file__).resolve().parents[3] / "deploy"
KUBERNETES = DEPLOY / "kubernetes"
OVERLAYS = sorted(file.parent.name for file in KUBERNETES.glob("*/kustomization.yaml"))
COMMANDS = typer.main.get_command(app).commands
ROLES = ("prefill", "decode")
SCRAPE_LABELS = {"namespace", "pod", "component"}
ALIKE_IN_BOTH_ROLES = (
    *("model", "served_model_name", "max_model_len"),
    *("dtype", "kv_cache_dtype", "transport", "speculative_config"),
)


def parse(command):
    program, name, *arguments = command
    assert program == "shunter"
    flags = COMMANDS[name].make_context(name, arguments).params
    if flags.get("speculative_config"):
        parse_speculative_config(flags["speculative_config"])
    return flags


def pod_of(workload):
    spec = workload["spec"]
    return (spec.get("template") or spec["leaderWorkerTemplate"]["workerTemplate"])["spec"]


def flags_of(workload):
    (container,) = pod_of(workload)["containers"]
    return parse(container["command"] + container["args"])


def check_layout(flags, nodes, gpus_a_node):
    assert flags["tensor_parallel_size"] * flags["data_parallel_size"] == nodes * gpus_a_node
    assert (flags["ranks_per_node"] or gpus_a_node) % flags["tensor_parallel_size"] == 0


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_each_pod_is_given_what_its_command_needs(overlay):
    objects = build(KUBERNETES / overlay)
    replicas = find(objects, "LeaderWorkerSet")
    assert replicas
    for workload in replicas + find(objects, "Deployment"):
        flags, pod = flags_of(workload), pod_of(workload)
        (container,) = pod["containers"]
        assert (flags["host"], flags["port"]) == ("0.0.0.0", container["ports"][0]["containerPort"])
        assert pod["terminationGracePeriodSeconds"] > flags["shutdown_timeout"] + 10
        secrets = {variable["name"] for variable in container["env"] if "valueFrom" in variable}
        assert "SHUNTER_CLUSTER_SECRET" in secrets
        assert ("SHUNTER_API_KEY" in secrets) == (flags.get("role") is None)
        if workload in replicas:
            limits = container["resources"]["limits"]
            check_layout(flags, workload["spec"]["leaderWorkerTemplate"]["size"], limits["nvidia.com/gpu"])
            nic = {"efa-direct": "vpc.amazonaws.com/efa", "verbs": "rdma/rdma_shared_device_a"}[
                flags["transport"]
            ]
            assert nic in limits


@pytest.mark.parametrize("overlay", [name for name in OVERLAYS if name != "combined"])
def test_the_router_and_the_scalers_find_roles_that_match(overlay):
    objects = build(KUBERNETES / overlay)
    (router,) = map(flags_of, find(objects, "Deployment"))
    shared = []
    for role, noun in zip(ROLES, ("prefillers", "decoders"), strict=True):
        (url,) = router[role]
        address = parse_address(role, url)
        (service,) = find(objects, "Service", address.host)
        (scaler,) = find(objects, "ScaledObject", noun)
        assert f"shunter:{noun}_wanted" in scaler["spec"]["triggers"][0]["metadata"]["query"]
        (flags,) = map(flags_of, find(objects, "LeaderWorkerSet", scaler["spec"]["scaleTargetRef"]["name"]))
        assert (flags["role"], flags["port"], service["spec"]["clusterIP"]) == (role, address.port, "None")
        shared.append([flags[name] for name in ALIKE_IN_BOTH_ROLES])
    assert shared[0] == shared[1]


@pytest.mark.parametrize("overlay", ["deepseek-v3-nvl72", "doctor/nvl72"])
def test_in_a_rack_each_pod_claims_the_imex_channel_and_stays_with_its_group(overlay):
    objects = build(KUBERNETES / overlay)
    (domain,) = find(objects, "ComputeDomain")
    assert (domain["apiVersion"], domain["spec"]["numNodes"]) == ("resource.nvidia.com/v1beta1", 0)
    assert find(objects, "LeaderWorkerSet")
    for replica in find(objects, "LeaderWorkerSet"):
        pod, template = pod_of(replica), replica["spec"]["leaderWorkerTemplate"]
        (claim,), resources = pod["resourceClaims"], pod["containers"][0]["resources"]
        assert (
            claim["resourceClaimTemplateName"] == domain["spec"]["channel"]["resourceClaimTemplate"]["name"]
        )
        assert resources["claims"] == [{"name": claim["name"]}]
        assert resources["limits"]["nvidia.com/gpu"] == 4
        assert 1 < template["size"] <= 18
        (together,) = pod["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        assert together["topologyKey"] == "nvidia.com/gpu.clique"
        assert together["matchLabelKeys"] == ["leaderworkerset.sigs.k8s.io/group-key"]
        # The first pod of a group is scheduled only if it matches its own term.
        labels = template["workerTemplate"]["metadata"]["labels"]
        assert together["labelSelector"]["matchLabels"].items() <= labels.items()


def test_a_replica_in_a_rack_insists_on_nvlink_between_its_nodes():
    replicas = map(flags_of, find(build(KUBERNETES / "deepseek-v3-nvl72"), "LeaderWorkerSet"))
    assert [flags["ranks_per_node"] for flags in replicas] == [8, 16]


@pytest.mark.parametrize("network", ["efa", "infiniband", "nvl72"])
@pytest.mark.parametrize("status", [0, 1])
def test_the_doctor_runs_in_a_replicas_pod_which_is_ready_if_it_passes(tmp_path, network, status):
    (doctor,) = find(build(KUBERNETES / "doctor" / network), "LeaderWorkerSet")
    (server,) = find(build(KUBERNETES / f"deepseek-v3-{network}"), "LeaderWorkerSet", "decode-replica")
    (container,), (serving,) = pod_of(doctor)["containers"], pod_of(server)["containers"]
    assert all(container[key] == serving[key] for key in ("env", "resources", "securityContext", "image"))
    assert "volumes" not in pod_of(doctor)

    programs = {"shunter": f'printf "%s\\n" shunter "$@"; exit {status}', "sleep": "exit 0"}
    for name, source in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{source}\n")
        (tmp_path / name).chmod(0o755)

    def run_in_pod(command):
        words = [word.replace("/tmp/", f"{tmp_path}/") for word in command]
        return subprocess.run(words, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}).returncode

    assert run_in_pod(container["command"] + container["args"]) == 0
    assert run_in_pod(container["readinessProbe"]["exec"]["command"]) == status
    flags = parse((tmp_path / "doctor.json").read_text().splitlines())
    assert (flags["cluster"], flags["as_json"], flags["device"]) == (True, True, "cuda")
    assert flags["transport"] == flags_of(server)["transport"]


@pytest.mark.parametrize("failing", ["nothing", "--label", "--cluster"])
def test_the_slurm_doctor_checks_each_node_and_then_all(tmp_path, failing):
    srun = f"""#!/bin/bash
echo "$*" >>steps; echo "${{#SHUNTER_CLUSTER_SECRET}}"; [[ " $* " != *" {failing} "* ]]"""
    (tmp_path / "srun").write_text(srun)
    (tmp_path / "srun").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    arguments = ["--ranks-per-node=16", "-dp", "64", "--transport=efa"]
    job = subprocess.run([DEPLOY / "slurm/doctor.sbatch", *arguments], cwd=tmp_path, env=environment)
    assert job.returncode == (failing != "nothing")
    steps = [line.split() for line in (tmp_path / "steps").read_text().splitlines()]
    flags = [parse(step[step.index("shunter") :]) for step in steps]
    assert [(one["cluster"], one["transport"]) for one in flags] == [(False, "efa"), (True, "efa")]
    assert [(one["data_parallel_size"], one["ranks_per_node"]) for one in flags] == [(1, None), (64, 16)]
    assert int((tmp_path / "shunter-doctor-7.json").read_text()) > 32


def test_every_query_uses_exported_metrics_and_labels(tmp_path):
    model = write_checkpoint(tmp_path, "deepseek_v3", num_nextn_predict_layers=1)
    flags = ["--load-format", "dummy", "--speculative-config", '{"method": "mtp"}', "-tp", 2]
    with deploy(model, flags, flags) as deployment:
        pages = [server.fetch("/metrics")[1].decode() for server in vars(deployment).values()]
    families = [family for page in pages for family in text_string_to_metric_families(page)]
    exported = {sample.name: sample.labels.keys() for family in families for sample in family.samples}

    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    scalers = find(build(KUBERNETES / "qwen3-235b-efa"), "ScaledObject")
    queries += [trigger["metadata"]["query"] for one in scalers for trigger in one["spec"]["triggers"]]
    for query in queries:
        names = re.findall(r"shunter:\w+", query)
        assert names, query
        assert set(names) <= exported.keys(), query
        labels = {*re.findall(r'(\w+)!?="', query), *re.findall(r"by \((\w+)\)", query)} - SCRAPE_LABELS
        assert all(labels <= exported[name] for name in names), query


# Each notes its arguments, and then runs until it is told to stop.
RECORDER = """#!/bin/bash
trap 'exit 0' TERM
printf '%s\\n' "${0##*/}" "$@" >"$RECORDS/.$$" && mv "$RECORDS/.$$" "$RECORDS/$$.args"
sleep infinity & wait
"""


@pytest.fixture
def submit(tmp_path):
    """Runs the Slurm script, with stand-ins for the programs that it calls."""
    programs = {"srun": RECORDER, "shunter": RECORDER, "scontrol": '#!/bin/sh\necho "$3" | tr , "\\n"\n'}
    for name, source in programs.items():
        (tmp_path / name).write_text(source)
        (tmp_path / name).chmod(0o755)
    jobs = []

    def submit(nodes, *arguments, api_key="key"):
        environment = {
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            "RECORDS": str(tmp_path),
            "SHUNTER_API_KEY": api_key,
            "SLURM_JOB_ID": "1",
            "SLURM_JOB_NODELIST": ",".join(f"gpu{number}" for number in range(nodes)),
        }
        command = [DEPLOY / "slurm/serve.sbatch", *arguments]
        jobs.append(subprocess.Popen(command, env=environment, start_new_session=True))
        return jobs[-1]

    yield submit
    for job in jobs:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.wait()


@pytest.mark.parametrize(
    ("preset", "overlay", "nodes", "gpus_a_node", "steps"),
    [
        ("qwen3-235b", "qwen3-235b-efa", 4, 8, 6),
        ("deepseek-v3", "deepseek-v3-efa", 6, 8, 4),
        ("deepseek-v3-nvl72", "deepseek-v3-nvl72", 18, 4, 5),
    ],
)
def test_the_slurm_script_starts_the_layouts_of_the_manifests(
    submit, tmp_path, preset, overlay, nodes, gpus_a_node, steps
):
    job = submit(nodes, preset, "/models/a b", "efa-direct" if overlay.endswith("efa") else "verbs", "2")
    wait_for(lambda: len(list(tmp_path.glob("*.args"))) == steps + 1, "the router and every step")
    router, *launched = sorted(file.read_text().splitlines() for file in tmp_path.glob("*.args"))
    manifests = map(flags_of, find(build(KUBERNETES / overlay), "LeaderWorkerSet"))
    expected = {flags["role"]: flags | {"model": "/models/a b"} for flags in manifests}
    leaders, gpus = [], []
    for step in launched:
        flags = parse(step[step.index("shunter") :])
        settings = dict(word.split("=", 1) for word in step if "=" in word)
        hosts, devices = settings["--nodelist"].split(","), settings["CUDA_VISIBLE_DEVICES"].split(",")
        check_layout(flags, len(hosts), len(devices))
        differences = {name for name, value in flags.items() if value != expected[flags["role"]][name]}
        assert differences <= {"port", "master_port", "shutdown_timeout"}
        leaders.append((flags["role"], hosts[0], flags["port"]))
        gpus += [(host, device) for host in hosts for device in devices]
    assert len(gpus) == len(set(gpus)) == nodes * gpus_a_node
    routed = [(role, urlsplit(url)) for role in ROLES for url in parse(router)[role]]
    assert sorted((role, url.hostname, url.port) for role, url in routed) == sorted(set(leaders))
    job.terminate()
    assert job.wait(WAIT_SECONDS) == 0


@pytest.mark.parametrize(
    ("nodes", "arguments", "api_key", "message"),
    [
        (2, "deepseek-v3 m efa", "key", "prefill leaves 1, but each decoder needs 2"),
        (2, "qwen3-235b m efa 2", "key", "prefill leaves 0"),
        (7, "deepseek-v3-nvl72 m verbs 3", "key", "each prefiller needs 2"),
        (2, "kimi m efa", "key", "the preset must be"),
        (2, "qwen3-235b m ib", "key", "the transport must be"),
        (2, "qwen3-235b m efa", "", "set SHUNTER_API_KEY"),
    ],
)
def test_the_slurm_script_refuses_bad_input(submit, capfd, nodes, arguments, api_key, message):
    assert submit(nodes, *arguments.split(), api_key=api_key).wait(WAIT_SECONDS) == 1
    assert message in capfd.readouterr().err
