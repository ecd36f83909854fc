"""The comparison with vLLM over HTTP, whose times were recorded once and are set beside Shunter's latest."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from doc_tables.markdown import hardware, paragraphs, table
from shunter.results import RECORDED, SIDE_BY_SIDE, Row

GOAL = 1.25
MODELS = {
    "qwen3-30b": "Qwen3-30B-A3B",
    "qwen3.5-35b": "Qwen3.5-35B-A3B",
    "deepseek-v3-6": "DeepSeek-V3 (6 layers)",
}
LOADS = {
    "decode-1": "decode of 1 stream",
    "decode-1-filtered": "decode of 1 stream with top-k and top-p",
    "decode-1-long": "decode of 1 stream after 30,000 tokens",
    **{f"decode-{streams}": f"decode of {streams} streams" for streams in (6, 16, 64, 256)},
    **{f"prefill-{tokens}": f"prefill of {tokens:,} tokens" for tokens in (300, 6000, 30_000)},
}
HEADLINE = ("decode-1", "decode-16", "decode-64", "decode-256", "prefill-6000", "prefill-30000")


@dataclass(frozen=True)
class Comparison:
    model: str
    load: str
    own: Row
    vllm: Row

    @property
    def speed_up(self) -> float:
        return float(self.vllm["us"] / self.own["us"])

    @property
    def times(self) -> str:
        """Rounds down, so that a figure never reads as meeting a goal that it misses."""
        return f"{math.floor(round(self.speed_up * 100, 6)) / 100:.2f}"


def comparisons() -> list[Comparison]:
    rows = {
        (model, load): RECORDED.get(f"{SIDE_BY_SIDE}{model}/{load}") for model in MODELS for load in LOADS
    }
    return [
        Comparison(model, load, row, row["earlier_peers"]["vLLM"])
        for (model, load), row in rows.items()
        if row and "vLLM" in row.get("earlier_peers", {})
    ]


def _listed(cases: Iterable[Comparison]) -> str:
    loads: dict[str, list[str]] = {}
    for case in cases:
        loads.setdefault(MODELS[case.model], []).append(f"{LOADS[case.load]} ({case.times})")
    return "; ".join(f"{model} at {_in_words(named)}" for model, named in loads.items())


def _in_words(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def verdict(cases: list[Comparison]) -> str:
    lost = _listed(case for case in cases if case.speed_up < 1)
    close = _listed(case for case in cases if 1 <= case.speed_up < GOAL)
    sentences = [f"**vLLM is still faster** for {lost}." if lost else "vLLM is faster in no measured case."]
    if close:
        sentences.append(f"Shunter is ahead, but under {GOAL} times as fast, for {close}.")
    else:
        sentences.append(f"Shunter is at least {GOAL} times as fast in {'the others' if lost else 'all'}.")
    return " ".join(sentences)


def _versions(cases: list[Comparison]) -> str:
    return ", ".join(dict.fromkeys(case.vllm["version"] for case in cases))


def full() -> str:
    cases = comparisons()
    cells = [
        [
            "" if index and cases[index - 1].model == case.model else MODELS[case.model],
            LOADS[case.load].capitalize(),
            case.own["us"] / 1e3,
            case.vllm["us"] / 1e3,
            case.times,
        ]
        for index, case in enumerate(cases)
    ]
    return paragraphs(
        table(["Model, in FP8", "Load", "Shunter, ms", "vLLM, ms", "Times as fast"], cells),
        verdict(cases),
        f"Hardware: {hardware(case.own for case in cases)}. The times of {_versions(cases)} were measured "
        f"earlier, on an {hardware(case.vllm for case in cases)}, and not in the same run as Shunter's.",
    )


def headline() -> str:
    cases = comparisons()
    times = {(case.model, case.load): case.times for case in cases}
    cells = [
        [LOADS[load].capitalize(), *(times.get((model, load), "") for model in MODELS)] for load in HEADLINE
    ]
    return paragraphs(
        table([f"Times as fast as {_versions(cases)}", *MODELS.values()], cells), verdict(cases)
    )


TABLES: dict[str, Callable[[], str]] = {"vllm": full, "vllm-headline": headline}
