"""Numbers and metrics that several processes share. Here each process is another mapping of the memory."""

import os
import random

import pytest
from prometheus_client.parser import text_string_to_metric_families

from shunter import Error, InvalidInput
from shunter.http.metrics import Registry, check_prefix
from shunter.http.shared import COUNTERS, SharedNumbers


def processes(count):
    first = SharedNumbers.create(count)
    return [first, *(SharedNumbers(os.dup(first.descriptor), count, index) for index in range(1, count))]


def samples(registry):
    families = text_string_to_metric_families(registry.render().decode())
    return [sample for family in families for sample in family.samples]


def test_names_agree_whatever_order_they_are_asked_in():
    one, other = processes(2)
    assert one.instance == other.instance != SharedNumbers.create().instance
    one.counter("a").add(1)
    other.counter("b").add(20)
    other.counter("a").add(300)
    one.gauge("a").add(4000)
    assert [other.counter("a").total(), one.counter("b").total(), other.gauge("a").total()] == [301, 20, 4000]
    with pytest.raises(Error, match="no room for many"):
        one.counters("many", COUNTERS)


def test_a_budget_is_never_passed_and_a_death_releases_only_that_processs_part():
    source, all_shared = random.Random(0), processes(3)
    budgets, held = [shared.gauge("bytes") for shared in all_shared], [0, 0, 0]
    for _ in range(500):
        index, amount = source.randrange(3), source.randrange(40)
        if source.random() < 0.2:
            all_shared[0].release(index)
            held[index] = 0
        else:
            fits = sum(held) + amount <= 100
            assert budgets[index].try_add(amount, 100) == fits
            held[index] += amount * fits
        assert [budget.total() for budget in budgets] == [sum(held)] * 3


def test_a_histogram_adds_up_over_processes_and_outlives_them():
    all_shared = processes(2)
    registries = [Registry(shared, "vllm") for shared in all_shared]
    one, other = (registry.histogram("wait", "Waits.", [1, 2.5]) for registry in registries)
    one.observe(1)
    other.observe(2, count=3)
    other.observe(9)
    all_shared[0].release(1)
    assert [(sample.name, sample.labels.get("le"), sample.value) for sample in samples(registries[0])] == [
        ("vllm:wait_bucket", "1.0", 1),
        ("vllm:wait_bucket", "2.5", 4),
        ("vllm:wait_bucket", "+Inf", 5),
        ("vllm:wait_count", None, 5),
        ("vllm:wait_sum", None, 16),
    ]


def test_a_label_stays_text():
    name = 'a"b\\n\n} 7\n# {x} 名'
    registry = Registry(SharedNumbers.create(), labels={"model_name": name})
    registry.counter("calls", "Calls.").add(2)
    assert [(sample.labels, sample.value) for sample in samples(registry)] == [({"model_name": name}, 2)]


@pytest.mark.parametrize("prefix", ["", "7up", "a b", "a\n", "a-b", "é"])
def test_a_prefix_that_prometheus_would_refuse_is_refused(prefix):
    with pytest.raises(InvalidInput, match="--metrics-prefix"):
        check_prefix(prefix)
