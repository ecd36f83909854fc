"""Runs that an engine cannot answer in one piece from an empty cache. Each asserts that it was not."""

from page_faults import PAGE
from parity import generate, random_prompts


def chunked(load):
    """`load` makes an engine from options. Some last chunks are shorter than a convolution."""
    engine = load(max_num_batched_tokens=37, max_num_seqs=4)
    answers = generate(engine, random_prompts(engine, [3 * 37 + 1]), 1)
    assert engine.stats().steps >= 4
    return [*generate(engine, random_prompts(engine, [37 + 2, 150, 2, 75], 1), 10), *answers]


def with_reused_prefixes(load):
    """The prompts part inside a page, and right at its end, where a draft's cache holds the next token."""
    engine = load()
    shared, *tails = random_prompts(engine, [2 * PAGE, 70, 9, 1, 30])
    prompts = [shared + tail for tail in tails]
    prompts += [prompts[0], prompts[0][: 2 * PAGE + 20] + tails[1]]
    answers = [generate(engine, [prompt], 8)[0] for prompt in prompts]
    cached = [answer.outputs[0].cached_tokens for answer in answers]
    assert cached[0] == 0
    assert min(cached[2:]) >= PAGE, cached
    assert cached[4] >= 2 * PAGE, cached
    return answers


def preempted(load):
    """Three prompts fit in four pages, but their answers need two pages each."""
    roomy = 16 << 20
    page_bytes = roomy // load(kv_cache_memory_bytes=roomy).stats().pages_total
    engine = load(kv_cache_memory_bytes=4 * page_bytes, max_model_len=2 * PAGE)
    answers = generate(engine, random_prompts(engine, [50, 54, 47]), 30)
    assert engine.stats().preemptions > 0
    return answers


SCHEDULES = [chunked, with_reused_prefixes, preempted]
