"""Sends a router the changes to what the engine has cached."""

import asyncio
from contextlib import suppress

from shunter import _core
from shunter.http.link import Link
from shunter.http.protocol import CacheChanges

INTERVAL_SECONDS = 0.05
NEWEST_VERSION = 2**64 - 1


def has_report(engine: _core.Engine) -> bool:
    return engine.cache_changes(NEWEST_VERSION).bucket_count > 0


def send_changes(engine: _core.Engine, link: Link, since: int) -> _core.CacheChanges:
    changes = engine.cache_changes(since)
    if changes.version > since:
        table = changes.bucket_count, changes.pages, changes.needs_snapshots
        link.send(CacheChanges(0, changes.version, *table, changes.buckets))
    return changes


async def keep_sending_changes(engine: _core.Engine, link: Link, version: int) -> None:
    """Changes that a slow link cannot take are merged in the engine, and take no memory here."""
    with suppress(_core.Error):  # The poller reports an engine that has gone.
        while True:
            changes = send_changes(engine, link, version)
            version = changes.version
            await link.flushed()
            await asyncio.sleep(0 if changes.has_more else INTERVAL_SECONDS)
