"""One request has one id and one trace, across the router, the decoder and the prefiller."""

import re
import socket
import sys

import pytest

from collector import collect
from serving import COMPLETIONS, WAIT_SECONDS, deploy, launch_server, serve, wait_for
from shunter import InvalidInput
from shunter.observability.traces import Tracer

TRACE, CALLER = "ab" * 16, "cd" * 8
HEADERS = {"X-Request-Id": "order-7", "traceparent": f"00-{TRACE}-{CALLER}-01"}
BODY = {"prompt": "private " * 10, "max_tokens": 4}
FLAG = "--otlp-traces-endpoint"
DIRECT = {"no_proxy": "127.0.0.1", "no_grpc_proxy": "127.0.0.1"}


def test_the_id_and_the_trace_reach_both_replicas(reciter_model):
    with collect() as collector:
        flags = (FLAG, collector.grpc_url)
        env = DIRECT | {"OTEL_BSP_SCHEDULE_DELAY": "50"}
        with deploy(reciter_model, flags, flags, router_flags=flags, env=env) as deployment:
            assert deployment.router.fetch(COMPLETIONS, BODY, HEADERS)[0] == 200
            wait_for(lambda: len(collector.spans) >= 3, "three spans")
            for server in vars(deployment).values():
                line = rf" INFO Request id=order-7 .*status=200 .*prompt_tokens=\d+ .*trace_id={TRACE}\n"
                wait_for(lambda: re.search(line, server.log()), "the request's line")  # noqa: B023
            assert f" decoder={deployment.decoder.url} " in deployment.router.log()
            assert f" prefiller={deployment.prefiller.url} " in deployment.router.log()
    router, decoder, prefiller = (
        next(span for span in collector.spans if span.service == f"shunter-{role}")
        for role in ("route", "decode", "prefill")
    )
    assert [span.trace for span in collector.spans] == [TRACE] * 3
    assert (router.parent, decoder.parent, prefiller.parent) == (CALLER, router.id, router.id)
    assert {span.attributes["gen_ai.request.id"] for span in collector.spans} == {"order-7"}
    for span in (router, decoder):
        assert span.attributes["gen_ai.usage.prompt_tokens"] == 80
        assert span.attributes["gen_ai.usage.completion_tokens"] == 4
        assert (
            0 < span.attributes["gen_ai.latency.time_to_first_token"] <= span.attributes["gen_ai.latency.e2e"]
        )
    assert "private" not in repr(collector.spans)


def test_spans_go_over_http_too_and_none_is_lost_at_exit(reciter_model):
    env = DIRECT | {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf", "OTEL_SERVICE_NAME": "mine"}
    with collect() as collector, serve(reciter_model, FLAG, collector.http_url, env=env) as server:
        assert server.fetch(COMPLETIONS, BODY | {"model": "private"}, {"traceparent": "nonsense"})[0] == 404
        assert (
            server.fetch(COMPLETIONS, BODY, {"traceparent": f"00-{TRACE}-{CALLER}-00"})[0] == 200
        )  # Unsampled.
        server.fetch("/health")
        server.process.terminate()
        assert server.process.wait(WAIT_SECONDS) == 0
    (span,) = collector.spans
    assert (span.service, span.parent, span.attributes["http.response.status_code"]) == ("mine", "", 404)
    assert "private" not in repr(span)


def test_a_collector_that_never_answers_stops_neither_requests_nor_the_exit(reciter_model):
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        serve(reciter_model, FLAG, f"127.0.0.1:{silent.getsockname()[1]}", env=DIRECT) as server,
    ):
        server.post(COMPLETIONS, BODY)
        server.process.terminate()
        assert server.process.wait(WAIT_SECONDS) == 0
        assert "Failed to export" in server.log()


def test_tracing_that_cannot_work_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/json")
    with pytest.raises(InvalidInput, match="must be grpc or http/protobuf"):
        Tracer("127.0.0.1:1", "shunter")
    without_extra = "import sys; sys.modules['opentelemetry'] = None; from shunter.cli import main; main()"
    with launch_server(
        tmp_path, FLAG, "127.0.0.1:1", command=[sys.executable, "-c", without_extra]
    ) as server:
        assert server.process.wait(WAIT_SECONDS) == 1
        assert "pip install 'shunter[otel]'" in server.log()
