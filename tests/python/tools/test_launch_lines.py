"""`shunter serve` takes the launch lines of `vllm serve`."""

import json
import os
import re
import shlex
import socket
from contextlib import ExitStack

import pytest
import typer.main
from hypothesis import given, settings
from hypothesis import strategies as st

from commands import run
from serving import CHAT, SHUNTER, launch
from shunter import InvalidInput
from shunter.checkpoint.tokenizer_config import read_chat_template
from shunter.cli.app import app
from shunter.cli.launch_line import vllm_flags
from shunter.cli.launch_line.command import NOTE, UnusableFlags
from shunter.cli.server_flags import read_api_keys
from shunter.generation.sampling import RANGES

SHUNTER_COMMAND = typer.main.get_command(app)
SERVE = SHUNTER_COMMAND.commands["serve"]
DEFAULTS = SERVE.make_context("serve", []).params


def read(line):
    """The parameters that differ from their defaults, and the note, without starting anything."""
    context = SERVE.make_context("serve", shlex.split(line) if isinstance(line, str) else line)
    changed = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in context.params.items()
        if value != DEFAULTS[name]
    }
    return changed, context.meta[NOTE]


def refusal(line):
    with pytest.raises(InvalidInput) as caught:
        read(line)
    return str(caught.value)


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        ("--model a/b --max_model_len=32k", "a/b --max-model-len 32000"),
        (
            "a/b --max-model-len 32K --kv-cache-memory-bytes 1.5g",
            "a/b --max-model-len 32768 --kv-cache-memory-bytes 1500000000",
        ),
        ("--trust-remote-code a/b -tp=2 -q fp8 -ep -O3", "a/b -tp 2 --quantization fp8"),
        ("--tensor-parallel 2 --gpu-memory-util 0.5", "-tp 2 --gpu-memory-utilization 0.5"),
        ("--disable-prefix-caching --no-enforce-eager", "--no-enable-prefix-caching"),
        ("--disable-log-stats --no-disable-log-stats --port 1 --port 2", "--port 2"),
        ("--max-model-len -1 --kv-cache-dtype bfloat16 -q modelopt --load-format fastsafetensors", ""),
        ("-pp 1 -dcp 1 --no-enable-lora --cpu-offload-gb 0.0 --max-logprobs 20 --runner generate", ""),
        ("""--allowed-methods '["*"]' --chat-template-content-format string --root-path ''""", ""),
        ("a/b --tokenizer a/b --dtype float", "a/b --dtype float32"),
        ("a/b --api-key x y --api-key z", "a/b --api-key x --api-key y --api-key z"),
        ("--api-key x a/b --api-key y", "a/b --api-key x --api-key y"),
        ("a/b --api-key -Ok3y -tp 2", "a/b --api-key=-Ok3y -tp 2"),
        ("--api-key 32k", "--api-key=32k"),
        ("a/b -cc.mode=3 --limit-mm-per-prompt.image 0 --cudagraph-capture-sizes 1 2 4", "a/b"),
        (
            "--hf_overrides.a_b.c 4k --hf-overrides.d=x.y --hf-overrides.e+ f,g",
            """--hf-overrides '{"a_b": {"c": 4000}, "d": "x.y", "e": ["f", "g"]}'""",
        ),
        ("""--rope-scaling '{"factor": 4}'""", """--hf-overrides '{"rope_scaling": {"factor": 4}}'"""),
        (
            "--spec-method qwen3_next_mtp --spec-tokens 2",
            """-sc '{"method": "mtp", "num_speculative_tokens": 2}'""",
        ),
        ("--structured-outputs-config.reasoning_parser qwen3", "--reasoning-parser qwen3"),
        (
            "--logging-config.formatter json --disable-uvicorn-access-log",
            "--log-format json --disable-access-log",
        ),
        (
            "-dp 32 -dpl 8 -dpr 16 -dpa head -dpp 77",
            "-dp 32 --nnodes 4 --node-rank 2 --master-addr head --master-port 77",
        ),
        ("-dp 8 -n 2 -dpr 4", "-dp 8 --nnodes 2 --node-rank 1"),
        ("-tp 16 -dpl 1 -n 2 -r 1", "-tp 16 --nnodes 2 --node-rank 1"),
    ],
)
def test_a_line_means_what_its_plain_spelling_does(line, meaning):
    assert read(line)[0] == read(meaning)[0]
    assert read(meaning)[1] == ""
    assert bool(read(line)[0]) == bool(meaning)


def test_ignored_flags_are_named_in_one_note_without_their_values(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "")
    _, note = read("-ep --trust-remote-code --moe-backend deep_gemm --no-async-scheduling --hf-token hush")
    assert note == (
        "These flags change nothing: -ep (always on); --trust-remote-code (a checkpoint's code never runs);"
        " --moe-backend (Shunter chooses its own kernels, and compiles nothing);"
        " --no-async-scheduling (they tune vLLM's scheduler)"
    )
    assert os.environ["HF_TOKEN"] == "hush"


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--no-enable-expert-parallel", "always split"),
        ("--distributed-executor-backend ray", "--nnodes"),
        ("--dtype half", "bfloat16"),
        ("--tool-call-parser mistral", "hermes"),
        ("--max-logprobs -1", "up to 20"),
        ("--max-logprobs 0", "up to 20"),
        ("""--allowed-methods '["GET"]'""", "every method"),
        ("--root-path /llm", "no prefix"),
        ("--h11-max-header-count 10", "fixed"),
        ("--use-fp64-gumbel", "float32"),
        ("--chat-template-content-format openai", "one string"),
        ("--cluster-secret -ep", "needs a value"),
        ("--served-model-name m a/b --api-key x y", "Put MODEL first"),
        ("a/b --tokenizer c/d", "Copy its files"),
        ("""--speculative-config '{"method": "eagle3"}'""", '"mtp"'),
        ("--structured-outputs-config.disable_any_whitespace true", "Drop disable_any_whitespace"),
        ("-dp 16 -dpl 6", "must divide their 16"),
        ("-dp 16 -dpl 0", "must divide their 16"),
        ("-dp 16 -dpl 8 -dpr 4", "multiple of 8 below 16"),
        ("-dp 16 -dpl 8 -n 4", "makes 2 nodes"),
        ("-dp 16 -dpr 8", "Add --data-parallel-size-local"),
        ("-dpl many", "whole number"),
        ("a/b --model c/d", "another model"),
        ("--max-modle-len 5", "Did you mean --max-model-len?"),
        ("--port --enforce-eager", "needs a value"),
        ("--enforce-eager=false", "--no-enforce-eager"),
        ("--hf-overrides 3 --hf-overrides.a 1", "no JSON object"),
    ],
)
def test_a_flag_that_cannot_be_honoured_gets_advice(line, advice):
    assert advice in refusal(line)


def test_all_such_flags_are_reported_at_once_before_anything_loads(tmp_path):
    secret = '{"kv_connector": "hush"}'
    flags = [
        "-pp",
        2,
        "--enable-lora",
        "--kv_transfer_config",
        secret,
        "-q",
        "awq",
        "--api-kye",
        "hush",
        "-ep",
    ]
    result = run("serve", tmp_path / "absent", *flags)
    assert result.returncode == 2
    first, *lines = result.stderr.splitlines()
    assert first == "error: cannot use 5 of the flags:"
    advice = dict(line.strip().split(": ", 1) for line in lines)
    assert advice.keys() == {"-pp 2", "--enable-lora", "--kv_transfer_config", "-q awq", "--api-kye"}
    assert "--data-parallel-size" in advice["-pp 2"]
    assert "shunter route" in advice["--kv_transfer_config"]
    assert "hush" not in result.stderr


@pytest.mark.parametrize(("line", "status"), [("--no-such-flag", 2), ("--port", 2), ("--dtype float16", 1)])
def test_only_a_malformed_line_exits_with_2(line, status):
    with pytest.raises(UnusableFlags) as caught:
        read(line)
    assert caught.value.exit_status == status


def test_the_tables_agree_with_the_command():
    own = {name for parameter in SERVE.params for name in parameter.opts}
    tables = [vllm_flags.TRANSLATED, *vllm_flags.IGNORED.values(), *vllm_flags.REFUSED.values()]
    assert sum(len(table.split()) for table in tables) == len(vllm_flags.FLAGS)  # None stands twice.
    assert {f"--{name}" for name in vllm_flags.FLAGS} & own == set()
    advised = set(re.findall(r"--[a-z-]+", " ".join(vllm_flags.REFUSED)))
    assert advised - own == {"--data-parallel-start-rank"}
    assert vllm_flags.FLAGS["max-logprobs"].neutral == (str(RANGES["logprobs"][1]),)


WORDS = [f"--{name}" for name in vllm_flags.FLAGS if name not in vllm_flags.VARIABLES]
ODD_WORDS = [
    *vllm_flags.TRANSLATED.replace("=", "").split()[:9],
    "-dp",
    "-dpl",
    "-dpr",
    "-n",
    "-sc",
    "-sc.a",
    "--",
]
VALUES = ["", "0", "-1", "8", "1e999", "{}", "[]", "null", '{"method": []}', "a/b", "9" * 5000, "\n"]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(WORDS) | st.sampled_from(ODD_WORDS) | st.sampled_from(VALUES), max_size=6))
def test_any_line_is_read_or_refused_with_a_message(words):
    try:
        _, note = read(words)
    except Exception as error:
        assert isinstance(error, InvalidInput) or hasattr(error, "format_message"), repr(error)  # noqa: PT017
    else:
        assert "\n" not in note


CONFIG = """\
# Comments are fine.
model: a/b
max_model_len: 32K
tensor-parallel-size: 2
served-model-name: 1.10
api-key: [0123, "no"]
enable-prefix-caching: false
trust-remote-code: true
enable-lora: no
revision:
speculative-config:
  method: mtp
"""


@pytest.mark.parametrize("saved", [CONFIG, "\ufeff" + CONFIG.replace("\n", "\r\n") + "\r\n"])
def test_a_config_file_gives_way_to_the_command_line(tmp_path, saved):
    (file := tmp_path / "serve.yaml").write_bytes(saved.encode())
    rest = """--max-model-len 32768 --served-model-name 1.10 --no-enable-prefix-caching"""
    assert read(f"--config {file}")[0] == read(f"a/b -tp 2 --api-key 0123 no -sc.method mtp {rest}")[0]
    overruled = "c/d -tp 4 --api-key k -sc.num_speculative_tokens 2"
    assert read(f"{overruled} --config={file}")[0] == read(f"-sc.method mtp {overruled} {rest}")[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("- port", "must map flags to values"),
        ("port: 1\napi-key: 'hush", "malformed: found unexpected end of stream, at line 2"),
        ("port: 1\npipeline-parallel-size: 2", "pipeline-parallel-size (serve.yaml, line 2) 2: "),
        ("api-key:", "needs a value"),
        ("api-key: []", "needs a value"),
        ("enforce-eager: 2", "true or false"),
        ("config: other.yaml", "cannot stand in a file"),
        ("hf-overrides: {a: !!python/name:os.getcwd ''}", "could not determine a constructor"),
        ("hf-overrides: &a {b: *a}", "malformed"),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, text, cause):
    (file := tmp_path / "serve.yaml").write_text(text)
    assert cause in refusal(f"--config {file}")
    assert "hush" not in refusal(f"--config {file}")


def test_a_chat_template_is_a_file_as_editors_save_it_or_its_own_text(tmp_path):
    template = "{% for m in messages %}\n{{ m.content }}\n{% endfor %}"
    (file := tmp_path / "chat.jinja").write_bytes(f"\ufeff{template}\n\n\n".replace("\n", "\r\n").encode())
    assert read_chat_template(str(file)) == read_chat_template(template) == template
    with pytest.raises(InvalidInput, match=r"absent\.jinja cannot be read"):
        read_chat_template("absent.jinja")


def test_vllms_variable_for_the_api_key_still_closes_the_server(monkeypatch):
    monkeypatch.delenv("SHUNTER_API_KEY", raising=False)
    monkeypatch.setenv("VLLM_API_KEY", "old")
    assert read_api_keys(None) == ["old"]
    monkeypatch.setenv("SHUNTER_API_KEY", "new")
    assert read_api_keys(None) == ["new"]


@pytest.mark.parametrize("command", [["serve"], ["route"], ["bench", "serve"]])
def test_help_has_every_flag_whole_at_80_columns(command, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    found = SHUNTER_COMMAND
    found.main([*command, "--help"], "shunter", standalone_mode=False)
    shown = capsys.readouterr().out
    for name in command:
        found = found.commands[name]
    flags = [flag for one in found.params if not one.hidden for flag in (*one.opts, *one.secondary_opts)]
    assert [flag for flag in flags if flag.startswith("--") and flag not in shown] == []
    assert max(map(len, shown.splitlines())) <= 80


def test_a_line_for_two_nodes_serves(random_model, tmp_path):
    """The checkpoint has code, which must not run."""
    folder = tmp_path / "model"
    folder.mkdir()
    for file in random_model.iterdir():
        (folder / file.name).symlink_to(file)
    (folder / "modeling.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    overrides = {"auto_map": {"AutoConfig": "modeling.Config"}, "rope_scaling": {"type": "yarn", "factor": 2}}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting_port = probe.getsockname()[1]
    line = f"""
        --model {folder} --device cpu --port 0 --trust-remote-code --enable_expert_parallel --max-model-len 2K
        --hf-overrides {shlex.quote(json.dumps(overrides))} --api-key first second
        --served-model-name main other --api-server-count 2
        --data-parallel-size 2 --data-parallel-size-local 1 --data-parallel-address 127.0.0.1
        --data-parallel-rpc-port {meeting_port} --all2all-backend deepep_low_latency
        --kv-cache-memory-bytes 16M
        --chat-template '{{{{ opening }}}}{{{{ messages[0].content }}}}'
        --default-chat-template-kwargs.opening abc
        --override-generation-config.max_new_tokens 3"""
    command = [*SHUNTER, "serve", *shlex.split(line)]
    with ExitStack() as stack:
        server = stack.enter_context(launch(*command))
        stack.enter_context(launch(*command, "--headless", "--data-parallel-start-rank", 1))
        server.wait_until_listening()
        body = {"messages": [{"role": "user", "content": "de"}], "ignore_eos": True, "model": "other"}
        assert server.fetch(CHAT, body)[0] == 401
        key = {"Authorization": "Bearer second"}
        answer = json.loads(server.fetch(CHAT, body, key)[1])
        assert (answer["model"], answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (
            "main",
            5,
            3,
        )
        listed = json.loads(server.fetch("/v1/models", None, key)[1])["data"]
        assert [model["id"] for model in listed] == ["main", "other"]
        assert "context of 2,048 tokens" in server.log()
        assert server.log().count("These flags change nothing") == 1
    assert not (tmp_path / "ran").exists()
