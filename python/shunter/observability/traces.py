"""OpenTelemetry spans, sent to a collector by OTLP. Only a command that traces imports this."""

import os
from collections.abc import Mapping

from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from shunter._core import InvalidInput

EXPORT_SECONDS = 3  # A collector that is down delays the exit by about this long.
PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")


class Tracer:
    """A thread exports the spans from a bounded queue, so a slow collector delays no request."""

    def __init__(self, endpoint: str, service_name: str) -> None:
        resource = Resource.create({SERVICE_NAME: service_name}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("shunter")
        self._propagator = TraceContextTextMapPropagator()

    def begin(self, name: str, headers: Mapping[str, str]) -> Span:
        """The span continues the trace in `headers`, if they have one."""
        return self._tracer.start_span(name, self._propagator.extract(headers), SpanKind.SERVER)

    def headers_of(self, span: Span) -> dict[str, str]:
        """The headers that make another server's span a child of this one."""
        headers: dict[str, str] = {}
        self._propagator.inject(headers, set_span_in_context(span))
        return headers

    def end(self, span: Span, attributes: Mapping[str, str | int | float], failure: str | None) -> None:
        span.set_attributes(attributes)
        if failure is not None:
            span.set_status(StatusCode.ERROR, failure)
        span.end()

    def close(self) -> None:
        self._provider.shutdown()


def _exporter(endpoint: str) -> SpanExporter:
    protocol = next(filter(None, map(os.environ.get, PROTOCOL_VARIABLES)), "grpc")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        # vLLM's examples have grpc://HOST:PORT and HOST:PORT, which the library would take to mean TLS.
        insecure = not endpoint.startswith("https://")
        return grpc.OTLPSpanExporter(endpoint, insecure=insecure, timeout=EXPORT_SECONDS)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        if not endpoint.startswith(("http://", "https://")):
            raise InvalidInput(
                f"over HTTP, --otlp-traces-endpoint is like http://HOST:4318/v1/traces, not {endpoint!r}"
            )
        return http.OTLPSpanExporter(endpoint, timeout=EXPORT_SECONDS)
    raise InvalidInput(
        f"the OTLP protocol is {protocol!r}, but {PROTOCOL_VARIABLES[0]} must be grpc or http/protobuf"
    )
