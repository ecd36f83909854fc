"""The device "auto" where CUDA cannot start, with a stand-in for NVIDIA's libraries."""

import json
import subprocess
import sys

import pytest

from commands import failure, run

# The CUDA runtime finds too few functions here, as in an old driver. cuInit returns the status in INIT.
STAND_IN = """
#include <stdlib.h>
#include <string.h>
static int number(const char* name) { return atoi(getenv(name)); }
static int write_name(char* to) { strcpy(to, getenv("CARD")); return 0; }
int cuInit(unsigned flags) { return number("INIT"); }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetAttribute(int* value, int which, int device) { *value = number("MAJOR"); return which != 75; }
int cuDeviceGetName(char* name, int size, int device) { return write_name(name); }
int nvmlInit_v2(void) { return number("INIT") == 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { *count = 1; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** device) { return 0; }
int nvmlDeviceGetCudaComputeCapability(void* device, int* major, int* minor) {
  *major = number("MAJOR");
  return 0;
}
int nvmlDeviceGetName(void* device, char* name, unsigned size) { return write_name(name); }
"""
OLD_DRIVER, NO_DEVICE, NO_FABRIC_MANAGER = 0, 100, 802


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """Gives the environment of a host with one card. Only one library answers: NVML, if cuInit fails."""
    folder = tmp_path_factory.mktemp("driver")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"],
        input=STAND_IN,
        text=True,
        check=True,
    )
    (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")

    def host(card, major, status, visible="0"):
        environment = {"CARD": card, "MAJOR": str(major), "INIT": str(status)}
        return environment | {"LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": visible}

    return host


@pytest.mark.parametrize(
    ("card", "major", "status"), [("H100", 9, OLD_DRIVER), ("B200", 10, NO_FABRIC_MANAGER)]
)
def test_a_hopper_or_a_blackwell_that_cannot_be_used_stops_the_server(
    host, random_model, card, major, status
):
    message = failure("serve", random_model, "--port", 0, env=host(card, major, status))
    assert message.startswith(f"error: {card} cannot be used: "), message
    assert "driver" in message or "CUDA toolkit" in message
    assert "--device cpu" in message


def test_a_program_is_stopped_too_unless_it_asks_for_the_cpu(host, random_model, monkeypatch):
    for name, value in host("H100", 9, OLD_DRIVER).items():
        monkeypatch.setenv(name, value)
    program = (
        "import shunter, sys; shunter.LLM(sys.argv[1], device='cpu'); print('ran'); shunter.LLM(sys.argv[1])"
    )
    done = subprocess.run([sys.executable, "-c", program, random_model], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "ran\n"), done.stderr
    assert "InvalidInput: H100 cannot be used" in done.stderr


def test_the_doctor_fails_where_serving_would_stop(host):
    result = run("doctor", "--json", env=host("H100", 9, NO_FABRIC_MANAGER))
    (finding,) = json.loads(result.stdout)
    assert (result.returncode, finding["status"]) == (1, "failed")
    assert finding["detail"].startswith("H100 cannot be used")


@pytest.mark.parametrize(
    ("card", "reason"),
    [
        (("RTX 5090", 12, OLD_DRIVER), "RTX 5090 is neither a Hopper nor a Blackwell for data centres"),
        (("H100", 9, NO_DEVICE, ""), 'this host has H100, but CUDA_VISIBLE_DEVICES is ""'),
    ],
)
def test_otherwise_it_runs_on_the_cpu_and_says_why(host, random_model, card, reason):
    result = run("generate", random_model, "Hi", "--max-tokens", 1, env=host(*card))
    assert result.returncode == 0, result
    assert f"shunter: running on the CPU: {reason}\n" in result.stderr
