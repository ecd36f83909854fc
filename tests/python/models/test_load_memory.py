"""Loading needs no second copy of the weights in host memory."""

import subprocess
import sys

import pytest

from checkpoints import write_checkpoint

MEASURE = """
import re, sys
from pathlib import Path
from shunter.bench import driver

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

before = peak()
folder, dtype = Path(sys.argv[1]), sys.argv[2]
engine = driver.load(folder, device="cpu", dtype=dtype, max_num_seqs=2, kv_cache_memory_bytes=4 << 20)
driver.complete(engine, [driver.request(range(64), max_tokens=2)])
print(peak() - before)
"""


@pytest.mark.parametrize(
    ("family", "storage", "dtype"),
    [("qwen3_moe", "bf16", "float32"), ("qwen3_moe", "fp8", "bfloat16"), ("granitemoe", "bf16", "bfloat16")],
)
def test_peak_memory_is_about_one_copy_of_the_weights(tmp_path, family, storage, dtype):
    sizes = {"hidden_size": 1024, "num_hidden_layers": 16 if storage == "fp8" else 8}
    folder = write_checkpoint(tmp_path, family, storage=storage, **sizes)
    stored = (folder / "model.safetensors").stat().st_size
    growth = int(subprocess.check_output([sys.executable, "-c", MEASURE, folder, dtype]))
    (folder / "model.safetensors").unlink()
    print(f"{growth / stored:.2f} copies of {stored >> 20} MiB")
    assert 0.8 * stored < growth < 1.25 * stored
