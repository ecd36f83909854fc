"""A folder includes or imports only itself and the folders listed before it, within a layer too."""

import ast
import re
from pathlib import Path, PurePosixPath

import pytest

ROOT = Path(__file__).resolve().parents[3]

# An entry is a folder without its subfolders, or one file that stands above the rest of its folder.
CPP = """
include/shunter
src/base
src/device src/device/cpu src/device/cuda
src/checkpoint
src/transfer/common src/transfer/providers src/transfer/topology src/transfer/gpu src/transfer/gpu/cuda
src/transfer/providers/local src/transfer/providers/libfabric src/transfer/providers/verbs
src/transfer src/transfer/core
src/comm/common src/comm/expert_parallel/protocol src/comm/all_reduce/protocol
src/comm/expert_parallel/cpu src/comm/expert_parallel/cuda src/comm/all_reduce/cpu src/comm/all_reduce/cuda
src/comm/backend src/comm/backend/cuda src/comm/group src/comm/expert_parallel src/comm/all_reduce
src/ops src/ops/cpu/simd src/ops/cpu
src/ops/cuda/ptx src/ops/cuda/launch
src/ops/cuda/gemm src/ops/cuda/gemm/sm90 src/ops/cuda/gemm/microscaled
src/ops/cuda/gemm/sm100 src/ops/cuda/gemm/selector
src/ops/cuda/attention src/ops/cuda/attention/prefill
src/ops/cuda/attention/gqa src/ops/cuda/attention/mla src/ops/cuda/attention/portable
src/ops/cuda/attention/cudnn src/ops/cuda/attention/compressor src/ops/cuda/attention/sparse
src/ops/cuda/indexer src/ops/cuda/gdn src/ops/cuda/moe src/ops/cuda/sampling src/ops/cuda/elementwise
src/ops/cuda src/ops/create_ops.cpp
src/model/weights src/model/layers src/model/moe src/model/families src/model
src/engine/common src/engine/kv_cache src/engine/kv_offload
src/engine/kv_transfer/peer_memory src/engine/kv_transfer
src/engine/nodes src/engine/scheduler
src/engine/worker src/engine/executor src/engine/front_link src/engine
src/bench src/bench/transfer src/bench/exchange src/bench/cluster src/bench/cluster/cuda
src/python
""".split()  # noqa: SIM905

PYTHON = [
    f"python/shunter/{entry}".rstrip("/.")
    for entry in """
    . ep compat compat/deep_ep
    observability checkpoint model_info results
    text text/json_schema text/tool_calls text/chat text/grammar
    generation/grammar generation http http/processes
    api/neutral api/openai api/completions api/chat api/agents api/responses api/messages api/tokenize api
    server/preparation server server/disaggregation server/serve.py
    router/options.py router/replicas router batch
    doctor evaluate quantize
    plan/cost plan plan/search plan/output
    bench bench/ops bench/peers bench/serve bench/engine bench/cli
    __init__.py cli/launch_line cli __main__.py
    """.split()  # noqa: SIM905
]


def includes(root, path):
    for name in re.findall(r'^#\s*include "([^"]+)"', path.read_text(), re.MULTILINE):
        yield next(top / name for top in (root / "src", root / "include") if (top / name).exists())


def imports(root, path):
    """Also finds the imports inside functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for name in names:
            if name.split(".")[0] == "shunter":
                yield module_file(root / "python" / name.replace(".", "/"))


def module_file(stem):
    """The last part of `stem` may be a name within the module."""
    files = (stem / "__init__.py", stem.with_suffix(".py"), stem.with_suffix(".pyi"))
    return next((file for file in files if file.exists()), None) or module_file(stem.parent)


def upward_uses(root, order, folders, suffixes, uses):
    def position(path):
        name = PurePosixPath(path.resolve().relative_to(root))
        entry = str(name) if str(name) in order else str(name.parent)
        assert entry in order, f"give {entry} its place among the layers"
        return order.index(entry)

    files = [path for folder in folders for path in (root / folder).rglob("*") if path.suffix in suffixes]
    own = {path: position(path) for path in files}
    return sorted(
        f"{path.relative_to(root)} -> {used.relative_to(root)}"
        for path in files
        for used in uses(root, path)
        if position(used) > own[path]
    )


def test_no_include_points_up():
    assert upward_uses(ROOT, CPP, ["include", "src"], {".h", ".cpp", ".cu", ".cuh"}, includes) == []


def test_no_import_points_up():
    assert upward_uses(ROOT, PYTHON, ["python/shunter"], {".py", ".pyi"}, imports) == []


def test_every_listed_layer_exists():
    assert [entry for entry in CPP + PYTHON if not (ROOT / entry).exists()] == []


def test_the_server_and_the_router_know_nothing_of_each_other():
    """The order of the layers keeps only the server from importing the router."""
    server, router = (ROOT / "python/shunter" / name for name in ("server", "router"))
    assert not [
        used for path in router.rglob("*.py") for used in imports(ROOT, path) if server in used.parents
    ]


def test_model_code_knows_no_kernel():
    kernel_words = r"select_gemm|GemmChoice|Gemm\b|Gemv|FusedMoe|\.(gemm|fused_gemv|fused_moe|quantize)\("
    files = [path for path in (ROOT / "src/model").rglob("*.*") if path.name != "dry_run.h"]  # It is an Ops.
    assert [path.name for path in files if re.search(kernel_words, path.read_text())] == []
    used = [used for path in files for used in includes(ROOT, path)]
    assert [path for path in used if re.search("src/ops/(cpu|cuda)/", str(path))] == []


@pytest.mark.parametrize(
    ("low", "high", "text", "uses"),
    [
        ("src/engine/kv_cache/a.h", "src/engine/scheduler/b.h", '#include "engine/scheduler/b.h"', includes),
        (
            "python/shunter/http/a.py",
            "python/shunter/api/b.py",
            "from shunter.api import b",
            imports,
        ),
    ],
)
def test_an_upward_use_is_found(tmp_path, low, high, text, uses):
    for name, content in ((low, text), (high, "")):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(content)
    assert upward_uses(tmp_path, CPP + PYTHON, ["."], {Path(low).suffix}, uses) == [f"{low} -> {high}"]
