"""Turns vLLM's flags and values into Shunter's, and finds all those that it cannot honour."""

import json
from collections.abc import Collection
from typing import Any

from shunter.cli.launch_line import vllm_flags
from shunter.cli.launch_line.reader import Given, Line, json_value
from shunter.generation.chat import REASONING_PARSERS, TOOL_CALL_PARSERS

DEFAULT = "it is the default"
DECLARED = "the checkpoint says how it is quantised"
SAFETENSORS = "Shunter reads safetensors with its own loader"
# For flags that both have: values of vLLM's that ask for what Shunter does without the flag.
DROPPED_VALUES = {
    "kv-cache-dtype": {"bfloat16": DEFAULT},
    "load-format": dict.fromkeys(("hf", "fastsafetensors", "instanttensor", "runai_streamer"), SAFETENSORS),
    "max-model-len": {"auto": DEFAULT, "-1": DEFAULT},
    "quantization": {
        "None": DEFAULT,
        **dict.fromkeys(
            ("modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed", "compressed-tensors"), DECLARED
        ),
    },
    "reasoning-parser": {"": DEFAULT},
}
# For flags that both have: the values that Shunter takes, and the advice for any other.
CHOICES = {
    "dtype": (("auto", "bfloat16", "float32"), "dtype must be bfloat16, or float32 on the CPU."),
    "generation-config": (
        ("auto", "vllm"),
        "Use auto or vllm, and --override-generation-config for the rest.",
    ),
    "kv-cache-dtype": (("auto", "fp8", "fp8_e4m3"), "kv_cache_dtype must be auto or fp8."),
    "load-format": (("auto", "safetensors", "dummy"), "Save the weights as safetensors, and drop the flag."),
    "quantization": (
        ("fp8", "mxfp8", "mxfp4", "nvfp4", "int4"),
        "quantization must be fp8, mxfp8, mxfp4, nvfp4 or int4. Serve a checkpoint in one of those, or BF16.",
    ),
    "reasoning-parser": (REASONING_PARSERS, f"It must be one of {', '.join(REASONING_PARSERS)}."),
    "tool-call-parser": (TOOL_CALL_PARSERS, f"It must be one of {', '.join(TOOL_CALL_PARSERS)}."),
}
# These are vLLM's older names for the method mtp, for the families that Shunter has.
MTP_METHODS = ("deepseek_mtp", "qwen3_next_mtp", "qwen3_5_mtp")
NGRAM_METHODS = ("ngram", "ngram_gpu", "[ngram]")


class Translation:
    """Rewrites `line` until it has only flags from `own`. What stands in the way is in its `problems`."""

    def __init__(self, line: Line, own: Collection[str]) -> None:
        self.environment: dict[str, str] = {}
        self._line = line
        self._ignored: dict[str, list[str]] = {}  # The keys are reasons.
        for name in [name for name in line.flags if name not in own]:
            self._apply_tables(name)
        self._read_structured_outputs()
        self._read_logging_config()
        self._read_speculation()
        self._place_node()
        self._check_tokenizer()
        self._check_values()

    @property
    def note(self) -> str:
        """The one log line about the flags that were accepted and dropped, or else nothing."""
        groups = [f"{' '.join(flags)} ({reason})" for reason, flags in self._ignored.items()]
        return f"These flags change nothing: {'; '.join(groups)}" if groups else ""

    def _ignore(self, flag: str, reason: str) -> None:
        self._ignored.setdefault(reason, []).append(flag)

    def _refuse(self, given: Given, advice: str) -> None:
        """Only a short, plain value is quoted: JSON and the values of unknown kinds may hold secrets."""
        value = given.values[0] if len(given.values) == 1 else ""
        quoted = value.replace("_", "").replace("-", "").isalnum() and len(value) <= 24
        self._line.problems.append((f"{given.spelling} {value}" if quoted else given.spelling, advice))

    def _apply_tables(self, name: str) -> None:
        flags = self._line.flags
        given = flags[name]
        if name in vllm_flags.RENAMED:
            flags.setdefault(vllm_flags.RENAMED[name], given)
        elif name in vllm_flags.JSON_KEYS:
            target, key = vllm_flags.JSON_KEYS[name]
            self._line.set_key(target, [key], json_value(given.values[0]), given.spelling)
        elif name in vllm_flags.VARIABLES:
            if given.values and given.values[0].lower() != "true":  # Alone, --hf-token means the saved token.
                self.environment[vllm_flags.VARIABLES[name]] = given.values[0]
        elif name in vllm_flags.ALWAYS_ON and not given.on:
            self._refuse(given, vllm_flags.ALWAYS_ON[name])
        elif name in vllm_flags.REASONS:
            self._ignore(_short(given), vllm_flags.REASONS[name])
        elif name in vllm_flags.ADVICE:
            neutral = [json_value(value) for value in (*vllm_flags.FLAGS[name].neutral, "None", "")]
            if not given.on or (given.values and json_value(given.values[0]) in neutral):
                self._ignore(_short(given), DEFAULT)
            else:
                self._refuse(given, vllm_flags.ADVICE[name])
        else:
            return  # It has a rule of its own.
        del flags[name]

    def _take_object(self, name: str) -> tuple[Given, dict[str, Any]]:
        given = self._line.flags.pop(name, Given(f"--{name}", ["{}"]))
        if isinstance(tree := json_value(given.values[0]), dict):
            return given, tree
        self._refuse(given, "It must be a JSON object.")
        return given, {}

    def _read_structured_outputs(self) -> None:
        given, config = self._take_object("structured-outputs-config")
        if parser := config.pop("reasoning_parser", None):
            self._line.flags.setdefault(
                "reasoning-parser", Given(f"{given.spelling}.reasoning_parser", [str(parser)])
            )
        if config.pop("backend", None):
            self._ignore(f"{_short(given)}.backend", "grammars are always compiled by llguidance")
        if asked := [key for key, value in config.items() if value]:
            self._refuse(
                given, f"Drop {', '.join(asked)}. A schema decides its own properties, after any reasoning."
            )

    def _read_logging_config(self) -> None:
        given, config = self._take_object("logging-config")
        for key, name in (("log_level", "log-level"), ("formatter", "log-format")):
            if key in config:
                self._line.flags.setdefault(name, Given(given.spelling, [str(config.pop(key))]))
        if config.pop("configure_logging", True) is not True or any(config.values()):
            self._refuse(
                given, "Only log_level and formatter can be set. They are --log-level and --log-format."
            )

    def _read_speculation(self) -> None:
        given = self._line.flags.get("speculative-config")
        if given is None or not isinstance(config := json_value(given.values[0]), dict):
            return
        if config.get("method") in MTP_METHODS:
            given.values = [json.dumps(config | {"method": "mtp"})]
        elif config.get("method") in NGRAM_METHODS or config.get("model") in NGRAM_METHODS:
            if config.get("model") in NGRAM_METHODS:
                del config["model"]
            given.values = [json.dumps(config | {"method": "ngram"})]
        elif config.get("method") != "mtp":
            self._refuse(given, 'Its "method" must be "mtp" or "ngram".')

    def _take_count(self, name: str, *, keep: bool = False) -> int | None:
        flags = self._line.flags
        if (given := flags.get(name) if keep else flags.pop(name, None)) is None:
            return None
        if type(count := json_value(given.values[0])) is int and count >= 0:
            return count
        if not keep:
            self._refuse(given, "It must be a whole number.")
        return None

    def _place_node(self) -> None:
        """vLLM gives each node a run of DP ranks. Shunter numbers the nodes, and deals the ranks evenly."""
        flags = self._line.flags
        local_flag, start_flag = flags.get("data-parallel-size-local"), flags.get("data-parallel-start-rank")
        local, start = (
            self._take_count("data-parallel-size-local"),
            self._take_count("data-parallel-start-rank"),
        )
        size = self._take_count("data-parallel-size", keep=True) or 1
        nnodes = self._take_count("nnodes", keep=True)
        if local_flag and local is not None:
            if local == 0 or size % local:
                advice = f"Every node holds the same number of DP ranks, so it must divide their {size}."
                return self._refuse(local_flag, advice)
            if nnodes is not None and nnodes <= size and nnodes != size // local:
                return self._refuse(
                    local_flag, f"That makes {size // local} nodes, but --nnodes is {nnodes}."
                )
            flags.setdefault("nnodes", Given("--nnodes", [str(size // local)]))
        if start_flag and start is not None:
            each = local or (size // nnodes if nnodes and nnodes <= size else None)
            if start and each is None:
                return self._refuse(start_flag, "Add --data-parallel-size-local.")
            if start >= size or start % (each or 1):
                return self._refuse(start_flag, f"It must be a multiple of {each} below {size}.")
            flags.setdefault("node-rank", Given("--node-rank", [str(start // (each or 1))]))
        return None

    def _check_tokenizer(self) -> None:
        flags = self._line.flags
        revision = flags["revision"].values if "revision" in flags else ["main"]
        for name, own in (("tokenizer", self._line.positionals), ("tokenizer-revision", revision)):
            if (given := flags.pop(name, None)) is None:
                continue
            if [value.rstrip("/") for value in given.values] == [value.rstrip("/") for value in own]:
                self._ignore(_short(given), DEFAULT)
            else:
                self._refuse(
                    given, "The tokenizer is the checkpoint's. Copy its files into the model's folder."
                )

    def _check_values(self) -> None:
        flags = self._line.flags
        if "dtype" in flags and flags["dtype"].values == ["float"]:
            flags["dtype"].values = ["float32"]
        for name, given in list(flags.items()):
            if reason := DROPPED_VALUES.get(name, {}).get(" ".join(given.values)):
                self._ignore(f"{_short(given)} {given.values[0]}", reason)
                del flags[name]
            elif name in CHOICES and given.values[0] not in CHOICES[name][0]:
                self._refuse(given, CHOICES[name][1])


def _short(given: Given) -> str:
    """The spelling without its place in a file."""
    return given.spelling.partition(" ")[0]
