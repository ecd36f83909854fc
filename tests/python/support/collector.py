"""An OpenTelemetry collector on loopback, which takes traces over gRPC or HTTP."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


@dataclass
class Span:
    service: str
    trace: str
    id: str
    parent: str
    failed: bool
    attributes: dict


def _values(attributes):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in attributes}


class Collector(service.TraceServiceServicer):
    def __init__(self):
        self.spans = []
        self.grpc_url = self.http_url = ""

    def Export(self, request, _context=None):  # noqa: N802
        for group in request.resource_spans:
            name = _values(group.resource.attributes)["service.name"]
            for span in (span for scope in group.scope_spans for span in scope.spans):
                ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
                failed = span.status.code == span.status.STATUS_CODE_ERROR
                self.spans.append(Span(name, *ids, failed, _values(span.attributes)))
        return messages.ExportTraceServiceResponse()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.collector.Export(messages.ExportTraceServiceRequest.FromString(body))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()


@contextmanager
def collect():
    collector = Collector()
    over_grpc = grpc.server(ThreadPoolExecutor(2))
    service.add_TraceServiceServicer_to_server(collector, over_grpc)
    collector.grpc_url = f"grpc://127.0.0.1:{over_grpc.add_insecure_port('127.0.0.1:0')}"
    over_grpc.start()
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as over_http:
        over_http.collector = collector
        collector.http_url = f"http://127.0.0.1:{over_http.server_port}/v1/traces"
        threading.Thread(target=over_http.serve_forever, args=[0.01]).start()
        try:
            yield collector
        finally:
            over_http.shutdown()
            over_grpc.stop(0).wait()
