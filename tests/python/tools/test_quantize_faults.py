"""`shunter quantize` with bad input, when it is interrupted, and on more weights than it may hold."""

import json
import os
import resource
import shutil
import signal
import subprocess
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoints import family_config, write_checkpoint, write_json
from commands import failure
from serving import SHUNTER, WAIT_SECONDS
from shunter import InvalidInput
from shunter.quantize.convert import convert
from shunter.quantize.formats import Format
from shunter.quantize.tensors import TensorSpec, create_shard
from tensor_shapes import tensor_shapes

DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture
def source(tmp_path):
    return write_checkpoint(tmp_path / "source", "llama")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """700 MB of zeros in a file with holes, which takes no time to make."""
    folder = tmp_path_factory.mktemp("large")
    config = family_config(
        "llama", hidden_size=1536, num_attention_heads=12, intermediate_size=4096, num_hidden_layers=7
    )
    write_json(folder / "config.json", config)
    specs = [TensorSpec(name, "F32", tuple(shape)) for name, shape in tensor_shapes(config, False).items()]
    last = create_shard(folder / "model.safetensors", specs)[-1]
    os.truncate(last.path, last.offset + last.nbytes)
    return folder


def edit(folder, change, **settings):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | settings)


def refusal(source, target=Format.mxfp4):
    output = source.parent / "out"
    with pytest.raises(InvalidInput) as caught:
        convert(str(source), output, target)
    assert not output.exists()
    return str(caught.value)


@pytest.mark.parametrize("target", Format)
@pytest.mark.parametrize(("name", "value"), [(f"{DOWN}.weight", "NaN"), ("lm_head.weight", "-inf")])
def test_a_weight_that_is_not_finite_is_named(source, target, name, value):
    edit(source, lambda tensors: tensors[name][130, 7].fill_(float(value)))
    assert f"{name} has {value} at row 130, column 7" in refusal(source, target)


def test_a_width_that_the_groups_do_not_divide_is_named(tmp_path):
    source = write_checkpoint(tmp_path / "source", "llama", intermediate_size=80)
    assert "layers.0.mlp.down_proj.weight has rows of 80 values" in refusal(source, Format.nvfp4)


@pytest.mark.parametrize(
    ("method", "parts"),
    [
        ("gptq", {"qweight": torch.zeros(56, 192, dtype=torch.int32)}),
        (
            "compressed-tensors",
            {"weight": torch.zeros(192, 448).to(torch.int8), "weight_scale": torch.ones(192, 1)},
        ),
        (
            "fp8",
            {"weight": torch.zeros(192, 448).to(torch.float8_e4m3fn), "weight_scale_inv": torch.ones(3, 7)},
        ),
    ],
)
def test_an_unknown_scheme_is_named_by_a_tensor(source, method, parts):
    stored = {f"{DOWN}.{part}": tensor for part, tensor in parts.items()}
    edit(source, lambda tensors: tensors.update(stored), quantization_config={"quant_method": method})
    assert f"{DOWN}.{list(parts)[-1].removesuffix('_scale')}" in refusal(source)


def test_a_microscaled_source_is_refused(source, tmp_path):
    convert(str(source), tmp_path / "small", Format.mxfp4)
    assert "down_proj.weight_packed has type U8 and is not block FP8" in refusal(tmp_path / "small")


def test_shapes_are_checked_against_the_config(source):
    edit(source, lambda tensors: None, intermediate_size=512)
    assert "but config.json implies [512, 192]" in refusal(source)


def test_free_space_is_checked_first(source, monkeypatch):
    usage = shutil.disk_usage(source)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "GB are free" in refusal(source)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("source", "not empty"),
        ("source/new/deeper", "inside the model's folder"),
        ("empty/../source/new", "inside the model's folder"),
        ("to-source/new", "inside the model's folder"),
        ("to-empty", "symbolic link"),
        ("to-nothing", "symbolic link"),
        ("source/config.json", "is a file"),
        (".", "not empty"),
    ],
)
def test_an_output_that_is_in_use_is_refused(source, tmp_path, name, reason):
    (tmp_path / "empty").mkdir()
    for place in ("source", "empty", "nothing"):
        (tmp_path / f"to-{place}").symlink_to(tmp_path / place)
    before = set(tmp_path.rglob("*"))
    with pytest.raises(InvalidInput, match=reason):
        convert(str(source), tmp_path / name, Format.fp8)
    assert set(tmp_path.rglob("*")) == before


def test_a_seed_needs_stochastic_rounding(source, tmp_path):
    assert "--rounding stochastic" in failure(
        "quantize", source, tmp_path / "out", "--format", "fp8", "--seed", 1
    )


def test_a_failed_write_leaves_a_given_folder_empty(source, tmp_path):
    (output := tmp_path / "out").mkdir()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            convert(str(source), output, Format.fp8)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not any(output.iterdir())


def start(source, output):
    # A shell's background jobs ignore SIGINT, and pass that on.
    command = ["env", "--default-signal", *SHUNTER, "quantize", source, output, "--format", "nvfp4"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing_that_looks_complete(large, tmp_path, ending):
    output = tmp_path / "out"
    with start(large, output) as process:
        deadline = time.monotonic() + WAIT_SECONDS
        while not any(output.rglob("*.safetensors")) and time.monotonic() < deadline:
            time.sleep(0.01)
        process.send_signal(ending)
    if ending != signal.SIGKILL:
        assert (process.returncode, output.exists()) == (128 + ending, False)
        return
    assert [path.name for path in output.iterdir()] == ["unfinished"]
    assert not any(output.rglob("config.json"))
    with pytest.raises(InvalidInput, match="was killed"):
        convert(str(large), output, Format.nvfp4)


def test_memory_stays_below_three_tensors_and_500_mb(large, tmp_path):
    # A child's own count starts from this process's, so it reads the peak of its address space instead.
    measure = (
        "import atexit, pathlib, shunter.cli\n"
        "atexit.register(lambda: print(pathlib.Path('/proc/self/status').read_text()))\n"
        "shunter.cli.main()"
    )
    command = [SHUNTER[0], "-c", measure, "quantize", large, tmp_path / "out", "--format", "mxfp4"]
    peak = 1024 * int(subprocess.check_output(command, text=True).split("VmHWM:")[1].split()[0])
    shutil.rmtree(tmp_path / "out")
    assert peak < 3 * (1536 * 4096 * 4) + 500e6 < (large / "model.safetensors").stat().st_size


@pytest.mark.parametrize("change", ["replaced", "copied over", "truncated"])
def test_a_source_that_changes_is_named_and_leaves_no_output(tmp_path, source, change):
    path, other = source / "model.safetensors", write_checkpoint(tmp_path / "other", "llama", seed=1)
    pending = [
        {
            "replaced": lambda: (other / path.name).replace(path),
            "copied over": lambda: shutil.copyfile(other / path.name, path),
            "truncated": lambda: os.truncate(path, 1 << 16),
        }[change]
    ]
    with pytest.raises(InvalidInput, match=r"model\.safetensors changed while it was being read"):
        convert(
            str(source), tmp_path / "out", Format.mxfp4, on_progress=lambda *_: pending and pending.pop()()
        )
    assert not (tmp_path / "out").exists()


def test_a_hard_link_to_the_source_is_no_change(tmp_path, source):
    backup = tmp_path / "backup"

    def link(*_):
        if not backup.exists():
            backup.hardlink_to(source / "model.safetensors")

    convert(str(source), tmp_path / "out", Format.mxfp4, on_progress=link)
    assert backup.exists()
    assert (tmp_path / "out" / "config.json").exists()


def test_an_unknown_key_is_logged_as_the_server_would(tmp_path, source, capfd):
    write_json(source / "config.json", json.loads((source / "config.json").read_text()) | {"wobble": 2})
    convert(str(source), tmp_path / "out", Format.mxfp4)
    assert capfd.readouterr().err == "shunter: config.json: ignoring unknown keys: wobble\n"


def test_an_index_may_add_files_to_the_single_one(tmp_path, source):
    whole = convert(str(source), tmp_path / "whole", Format.mxfp4)
    name = f"{DOWN}.weight"
    homes = dict.fromkeys(load_file(source / "model.safetensors"), "model.safetensors")
    edit(source, lambda tensors: save_file({name: tensors.pop(name)}, source / "more.safetensors"))
    write_json(source / "model.safetensors.index.json", {"weight_map": homes | {name: "more.safetensors"}})
    assert convert(str(source), tmp_path / "split", Format.mxfp4) == whole
