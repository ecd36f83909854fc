"""The router's periodic log line."""

import logging

from fake_replicas import in_cluster, until
from shunter.observability import throughput
from shunter.observability.formats import FIELDS


@in_cluster
async def test_throughput_is_logged_only_around_work(cluster, caplog, monkeypatch):
    monkeypatch.setattr(throughput, "SECONDS", 0.01)
    caplog.set_level(logging.INFO, "shunter")

    def lines():
        return [getattr(record, FIELDS) for record in caplog.records if record.message == "Throughput"]

    router = await cluster.router(await cluster.prefiller(), await cluster.decoder())
    await router.metric("decoders_wanted")
    assert lines() == []
    assert (await router.ask())[0] == 200
    await until(lambda: any(line["requests_per_second"] > 0 for line in lines()))
    idle = {"requests_per_second": 0, "refused": 0, "failed": 0, "running": 0, "waiting": 0}
    await until(lambda: lines()[-1] == idle | {"prefillers": 1, "decoders": 1})
