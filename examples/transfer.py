"""One process writes pages into another's array. Give a provider, such as verbs, or get tcp on loopback."""

import multiprocessing
import sys

import numpy as np

from shunter.transfer import TransferEngine

PAGES_SENT = 7  # The immediate: any number that the two sides agree on.


def send(provider: str, descriptor: bytes) -> None:
    pages = np.repeat(np.float32([[10], [20], [30]]), 4096, axis=1)
    with TransferEngine(provider, name="sender") as engine:
        source = engine.register(pages)
        target = engine.import_region(descriptor)
        engine.write_pages(
            source, [0, 1, 2], target, [5, 0, 3], page_bytes=pages[0].nbytes, immediate=PAGES_SENT
        ).wait()


def main(provider: str = "tcp") -> None:
    cache = np.zeros((6, 4096), np.float32)
    with TransferEngine(provider, name="receiver") as engine:
        # A descriptor is plain bytes. Here it goes as an argument; any channel will do.
        descriptor = engine.register(cache).descriptor
        sender = multiprocessing.get_context("spawn").Process(target=send, args=(provider, descriptor))
        sender.start()
        engine.expect(PAGES_SENT).wait()
        print("pages now hold", cache.mean(axis=1).tolist())
        sender.join()
    sys.exit(sender.exitcode)


if __name__ == "__main__":
    main(*sys.argv[1:])
