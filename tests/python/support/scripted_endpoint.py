"""An OpenAI endpoint on loopback that answers as a test's script says."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = b"data: [DONE]\n\n"
BREAK = object()  # Closes the connection in the middle of the body.
HANG = object()  # Sends nothing more until the test ends.


def event(**fields):
    return b"data: %b\n\n" % json.dumps(fields).encode()


def text(content, finish_reason=None):
    return event(choices=[{"text": content, "finish_reason": finish_reason}])


def delta(finish_reason=None, **fields):
    return event(choices=[{"delta": fields, "finish_reason": finish_reason}])


def usage(completion_tokens, prompt_tokens=7):
    return event(choices=[], usage={"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens})


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        found = self.path == "/v1/models"
        extra = {} if self.server.vocabulary is None else {"max_model_len": 4096}
        models = {"data": [{"id": name} | extra for name in ("first", "second")]}
        self.answer(200 if found else 404, models if found else {})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/detokenize" and (pieces := self.server.vocabulary):
            self.answer(200, {"prompt": "".join(pieces[i] for i in body["tokens"] if i < len(pieces))})
            return
        if self.path == "/detokenize":
            self.answer(404, {"detail": "Not Found"})
            return
        self.server.requests.append(body)
        self.server.headers = self.headers
        steps = self.server.script(body)
        if isinstance(steps, int):
            self.answer(steps, {"error": {"message": "scripted refusal"}})
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream; charset=utf-8")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for step in steps:
            if step is HANG:
                self.server.ended.wait()
            if step in (HANG, BREAK):
                self.close_connection = True
                return
            if isinstance(step, bytes):
                self.wfile.write(b"%x\r\n%b\r\n" % (len(step), step))
            else:
                time.sleep(step)
        self.wfile.write(b"0\r\n\r\n")

    def answer(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def handle(self):
        with suppress(ConnectionError):  # The generator leaves a request that has failed.
            super().handle()

    def log_message(self, *_):
        pass


class Endpoint(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, script, vocabulary):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script = script
        self.vocabulary = vocabulary
        self.requests = []
        self.ended = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"


@contextmanager
def scripted(script, vocabulary=None):
    """`script` maps a request's body to a status, or to steps: bytes to send and seconds to wait.

    With a `vocabulary` it lists its models as vLLM does, and has /detokenize unless that is empty.
    """
    with Endpoint(script, vocabulary) as endpoint:
        threading.Thread(target=endpoint.serve_forever, args=[0.01]).start()
        try:
            yield endpoint
        finally:
            endpoint.ended.set()
            endpoint.shutdown()
