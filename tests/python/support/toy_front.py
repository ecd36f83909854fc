"""A server of several front processes with no engine: `python -c "import toy_front; ..." COUNT SECONDS`."""

import asyncio
import os
import sys
import threading
from functools import partial

from aiohttp import web

from shunter._core import Error
from shunter.http.app import allow_many_connections, listen, serving_http, url_of
from shunter.http.metrics import Registry, scrape_response
from shunter.http.middleware import render_errors
from shunter.http.processes.supervisor import serve_in_processes
from shunter.observability import process


async def front(secret, listener, lifecycle):
    registry = Registry(lifecycle.shared)
    calls = registry.counter("calls", "Calls.")
    held = registry.gauge("held", "Streams that are open.")

    async def who(request):
        lifecycle.check_serving()
        calls.add()
        lifecycle.shared.run_unless_locked(lambda: None)
        return web.json_response({"pid": os.getpid(), "secret": secret})

    async def hold(request):
        with lifecycle.admitted():
            if not held.try_add(1, limit=3):
                return web.Response(status=429)
            try:
                response = web.StreamResponse(headers={"Pid": str(os.getpid())})
                await response.prepare(request)
                await asyncio.Future()
            finally:
                held.add(-1)

    async def scrape(request):
        return scrape_response(registry.render())

    async def fail(request):
        lifecycle.fail(Error("the toy broke"))
        return web.Response()

    async def freeze(request):
        with lifecycle.shared.locked():
            print("Frozen", flush=True)
            threading.Event().wait()

    routes = [web.get(f"/{handler.__name__}", handler) for handler in (who, hold, fail, freeze)]
    async with serving_http(listener, [*routes, web.get("/metrics", scrape)], [render_errors({})], lifecycle):
        await lifecycle.ended.wait()


def main():
    process.start(process.options)
    allow_many_connections()
    listener = listen("127.0.0.1", 0)
    try:
        serve_in_processes(
            listener,
            int(sys.argv[1]),
            partial(front, os.environ["TOY_SECRET"]),
            shutdown_timeout=float(sys.argv[2]),
            on_ready=lambda: print(f"Serving at {url_of(listener)}", flush=True),
        )
    except Error as error:
        process.stop()
        sys.exit(f"error: {error}")
