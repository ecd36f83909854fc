"""The tables of what agent traffic gains from the host tier and from n-gram drafts."""

from collections.abc import Callable

from doc_tables.markdown import caption, figure, hardware, paragraphs, percent, table
from doc_tables.measured import MODELS
from shunter.results import RECORDED


def host_tier() -> str:
    restore, decode = (
        RECORDED[f"kv-offload/qwen3-30b-fp8/{case}"] for case in ("restore-30000", "decode-64")
    )
    return paragraphs(
        f"The first token takes {figure(restore['us'] / 1e3)} ms, against "
        f"{figure(restore['computed_us'] / 1e3)} ms to compute the prompt. Decode is "
        f"{decode['slowdown']:.1%} slower while {figure(decode['load_gb_s'])} GB/s come back and "
        f"{figure(decode['store_gb_s'])} GB/s leave. {caption([restore, decode])}"
    )


def conversations() -> str:
    rows = {
        (name, where): RECORDED[f"conversations/{model}/12-layers/{case}"]
        for model, name in MODELS.items()
        for case, where in (("one-server", "One server"), ("routed", "Routed"))
    }
    cells = [
        [
            *labels,
            f"{percent(row['hit_rate'])} ({percent(row['hit_rate_without_tier'])})",
            *(
                f"{figure(row[key])} ({figure(row[f'{key}_without_tier'])})"
                for key in ("tokens_per_second", "median_ms_to_first_token")
            ),
        ]
        for labels, row in rows.items()
    ]
    headings = ["Model", "", "Hits of reusable tokens", "Output tokens per second", "Median first token, ms"]
    return paragraphs(
        table(headings, cells), f"Figures in brackets are without the tier. {caption(list(rows.values()))}"
    )


def ngram() -> str:
    cases = [
        "engine/qwen3-30b-fp8/decode-{}",
        "ngram/qwen3-30b-fp8/decode-{}-no-repeats",
        "ngram/qwen3-30b-fp8/decode-{}-repeats",
    ]
    rows = {batch: [RECORDED[case.format(batch)] for case in cases] for batch in (1, 64)}
    cells = [[str(batch), *(row["tokens_per_second"] for row in each)] for batch, each in rows.items()]
    headings = ["Batch", "Tokens per second without drafts", "With no repeats", "With 80% accepted"]
    return paragraphs(table(headings, cells), f"Hardware: {hardware(rows[1])}.")


TABLES: dict[str, Callable[[], str]] = {
    "host-tier": host_tier,
    "conversations": conversations,
    "ngram": ngram,
}
