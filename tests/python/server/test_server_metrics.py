"""What Prometheus, vLLM's dashboard and a gateway's endpoint picker read, at Qwen3-235B's size."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode

import pytest

from nodes import free_port
from process_tree import children
from serving import COMPLETIONS, Server, serve, wait_for
from shunter.model_info.presets import QWEN3_235B

NAME = 'Qwen "235B"\\'
# The size of a scrape depends on the layers and the experts, and not on their widths.
NARROW = {"hidden_size": 32, "moe_intermediate_size": 32, "head_dim": 32, "vocab_size": 64}
NARROW |= {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 128}
# These are the series in the queries of vLLM's examples/observability/prometheus_grafana/grafana.json.
DASHBOARD_HISTOGRAMS = [
    "e2e_request_latency_seconds",
    "time_to_first_token_seconds",
    "inter_token_latency_seconds",
    "request_time_per_output_token_seconds",
    "request_prompt_tokens",
    "request_generation_tokens",
]
DASHBOARD_SERIES = [
    *(f"{name}_{part}" for name in DASHBOARD_HISTOGRAMS for part in ("bucket", "sum", "count")),
    *(f"request_{phase}_time_seconds_sum" for phase in ("queue", "prefill", "decode")),
    "request_max_num_generation_tokens_sum",
    "prompt_tokens_total",
    "generation_tokens_total",
    "request_success_total",
    "num_requests_running",
    "num_requests_waiting",
    "kv_cache_usage_perc",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    (folder / "config.json").write_text(json.dumps(QWEN3_235B | NARROW))
    flags = ["--load-format", "dummy", "-dp", 2, "--max-num-seqs", 2, "--cpu-threads", 1]
    with serve(folder, *flags, "--metrics-prefix", "vllm", "--api-server-count", 2, name=NAME) as server:
        for _ in range(2):
            server.post(COMPLETIONS, {"prompt": [1, 2, 3], "max_tokens": 4, "ignore_eos": True})
        yield server


@contextmanager
def prometheus(folder, target):
    """Yields a function that runs a query."""
    program = shutil.which("prometheus", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    assert program, "there is no `prometheus`; scripts/test installs it"
    jobs = [
        {"job_name": job, "metrics_path": path, "static_configs": [{"targets": [f"127.0.0.1:{target}"]}]}
        for job, path in (("server", "/metrics"), ("experts", "/metrics/experts"))
    ]
    (folder / "config.yml").write_text(
        json.dumps({"global": {"scrape_interval": "2s"}, "scrape_configs": jobs})
    )
    port = free_port()
    flags = [f"--web.listen-address=127.0.0.1:{port}", "--config.file=config.yml", "--storage.tsdb.path=data"]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen([program, *flags], cwd=folder, stderr=log) as run,
    ):
        api = Server(run, folder / "log", port)

        def query(text):
            assert run.poll() is None, api.log()
            with suppress(ConnectionRefusedError):
                status, answer = api.fetch(f"/api/v1/query?{urlencode({'query': text})}")
                return json.loads(answer)["data"]["result"] if status == 200 else []
            return []

        try:
            yield query
        finally:
            run.kill()


def test_the_real_prometheus_reads_all_that_vllms_dashboard_and_an_endpoint_picker_ask_for(server, tmp_path):
    with prometheus(tmp_path, server.port) as query:
        wait_for(lambda: len(query("up == 1")) == 2, "both scrapes")

        def value(text):
            (result,) = query(text)
            return float(result["value"][1])

        selector = f"{{model_name={json.dumps(NAME)}}}"
        assert [name for name in DASHBOARD_SERIES if not query(f"vllm:{name}{selector}")] == []
        assert value("vllm:generation_tokens_total") == 8
        assert value("vllm:request_max_num_generation_tokens_sum") == 8
        phases = [value(f"vllm:request_{name}_time_seconds_sum") for name in ("queue", "prefill", "decode")]
        assert min(phases) >= 0
        assert 0 < sum(phases) <= value("vllm:e2e_request_latency_seconds_sum")
        assert 2 < value("histogram_quantile(0.5, vllm:request_generation_tokens_bucket)") <= 5
        (cache,) = query("vllm:cache_config_info == 1")
        assert int(cache["metric"]["block_size"]) == 64
        assert f"KV cache of {int(cache['metric']['num_gpu_blocks']) * 64 // 2:,} " in server.log()
        assert value('count(vllm:expert_tokens_total{job="experts"})') == 94 * 128
        assert query('vllm:expert_tokens_total{job="server"} or {__name__=~"shunter:.*"}') == []


def test_a_scrape_takes_under_5_ms(server):
    pids = [server.process.pid, *children(server.process.pid)]

    def cpu_seconds():
        threads = (thread for pid in pids for thread in Path(f"/proc/{pid}/task").iterdir())
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9

    with closing(server.connect()) as connection:
        before = cpu_seconds()
        for _ in range(100):
            connection.request("GET", "/metrics")
            page = connection.getresponse().read()
        each = (cpu_seconds() - before) / 100
    print(f"a scrape has {len(page)} bytes, and takes {each * 1e3:.2f} ms of CPU time")
    assert b"vllm:num_requests_waiting" in page
    assert each < 0.005
