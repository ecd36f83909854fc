"""The router's arithmetic: other routers' load, and the replicas wanted."""

import asyncio
import os
import subprocess
import sys

import pytest

from shunter.http.protocol import Status
from shunter.http.shared import SharedNumbers
from shunter.router.replicas.load import LoadTable
from shunter.router.replicas.scaling import PrefillMeter, decoders_wanted, prefillers_wanted


def claim(table, name):
    return asyncio.run(table.claim([name]))[0]


def test_work_that_ends_during_a_poll_is_not_taken_for_another_routers():
    load = claim(LoadTable(SharedNumbers.create()), "a decoder")
    load.add(3)
    load.begin_poll()
    load.add(1)
    load.remove(2)
    load.end_poll(reported=4 + 5)
    assert load.total == 2 + 5
    load.remove(2)
    assert load.total == 5
    load.begin_poll()
    load.add(1)
    load.end_poll(reported=0)
    assert load.total == 1


class Prefillers:
    """Each is polled once a second."""

    def __init__(self):
        self.now = 0
        self.meter = PrefillMeter(lambda: self.now)
        self._totals = {}

    def work(self, instances, seconds, tokens, busy):
        for _ in range(seconds):
            self.now += 1
            for instance in instances:
                total, time = self._totals.get(instance, (10**6, 10**4))
                self._totals[instance] = total, time = total + tokens, time + busy
                status = Status(
                    role="prefill",
                    instance=instance,
                    draining=False,
                    model="m",
                    max_model_len=1,
                    settings=[],
                    kv_cache_tokens=1,
                    max_num_seqs=1,
                    sequences=0,
                    accepted_tokens=total,
                    filled_tokens=total,
                    busy_seconds=time,
                )
                self.meter.record(status)


def test_prefillers_wanted_follows_the_load_and_not_the_number_of_replicas():
    fleet = Prefillers()
    fleet.work("ab", 10, tokens=900, busy=0.9)
    assert prefillers_wanted(fleet.meter, [0, 0], 0.6) == pytest.approx(3)
    fleet.work("ab", 100, tokens=900, busy=0.9)
    fleet.work("cde", 20, tokens=600, busy=0.6)
    assert prefillers_wanted(fleet.meter, [0, 0, 0], 0.6) == pytest.approx(3, rel=0.02)
    assert prefillers_wanted(fleet.meter, [18_000, 18_000, 0], 0.6) == pytest.approx(5, rel=0.02)
    fleet.work("cde", 60, tokens=0, busy=0)
    assert (fleet.meter.input_rate(), fleet.meter.speed()) == (0, pytest.approx(1000))
    assert prefillers_wanted(fleet.meter, [0, 0, 0], 0.6) == 1
    fleet.work("c", 300, tokens=0, busy=0)
    assert fleet.meter.speed() == pytest.approx((10**6 + 20 * 600) / (10**4 + 20 * 0.6))


def test_before_any_measurement_the_busy_prefillers_are_counted():
    assert prefillers_wanted(PrefillMeter(), [], 0.5) == 1
    assert prefillers_wanted(PrefillMeter(), [10, 0, 10], 0.5) == 4


def test_decoders_wanted_uses_the_mean_cap():
    assert [decoders_wanted(60, [10, 30]), decoders_wanted(0, [10]), decoders_wanted(5, [])] == [3, 1, 1]


def test_a_replica_has_one_place_and_one_load_in_all_processes_until_none_knows_it():
    first = SharedNumbers.create(2)
    ours, theirs = LoadTable(first), LoadTable(SharedNumbers(os.dup(first.descriptor), 2, 1))
    a, b = claim(ours, "a"), claim(ours, "b")
    their_b, their_a = claim(theirs, "b"), claim(theirs, "a")
    assert (a.place, b.place, their_a.place, their_b.place) == (0, 1, 0, 1)
    assert [b.add(2, limit=3), their_b.add(2, limit=3), their_b.add(1, limit=3)] == [True, False, True]
    assert (a.total, b.total, b.own) == (0, 3, 2)
    ours.release(a)
    assert claim(ours, "c").place == 2
    theirs.release(their_a)
    assert claim(ours, "d").place == 0


def test_a_process_that_stalls_with_the_lock_stops_neither_the_event_loop_nor_new_replicas():
    shared = SharedNumbers.create(2)
    table = LoadTable(shared)
    stall = f"import fcntl; fcntl.lockf({shared.descriptor}, fcntl.LOCK_EX); print(flush=True); input()"

    async def run():
        claiming = asyncio.create_task(table.claim(["a", "b"]))
        await asyncio.sleep(0)
        assert not claiming.done()
        return [load.place for load in await claiming]

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", stall], pass_fds=[shared.descriptor], **pipes) as holder:
        holder.stdout.readline()
        assert asyncio.run(run()) == [0, 1]
        holder.communicate(b"\n")
