"""Several front processes behave as one server. These have no engine."""

import json
import os
import select
import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import pytest

from process_tree import children, is_running
from serving import WAIT_SECONDS, launch, wait_for


@contextmanager
def toy(count=2, shutdown_timeout=1000, setting="pass"):
    program = "import toy_front; from shunter.http.processes import supervisor"
    command = [sys.executable, "-c", f"{program}; {setting}; toy_front.main()", count, shutdown_timeout]
    with launch(*command, env={"TOY_SECRET": "sesame", "PYTHONPATH": os.pathsep.join(sys.path)}) as server:
        yield server.wait_until_listening()


@pytest.fixture
def pair():
    with toy() as server:
        yield server


def who(server):
    return json.loads(server.fetch("/who")[1])["pid"]


def hold(stack, server):
    """Opens a stream that lasts until it is closed, and returns its connection and its process's id."""
    connection = stack.enter_context(closing(server.begin("/hold")))
    return connection, int(connection.getresponse().headers["Pid"])


def test_a_burst_of_connections_is_spread_evenly_and_counted_once(pair):
    before = pair.metric("calls_total")
    with ExitStack() as stack:
        connections = [stack.enter_context(closing(pair.begin("/who"))) for _ in range(600)]
        shares = Counter(json.load(connection.getresponse())["pid"] for connection in connections)
    assert shares == dict.fromkeys(children(pair.process.pid), 300)
    assert [pair.metric("calls_total") - before for _ in range(2)] == [600, 600]


def test_lasting_connections_do_not_all_fall_on_one_process_when_short_ones_come_between(pair):
    shares = Counter()
    with ExitStack() as stack:

        def both_have_many():
            who(pair)
            shares[json.load(stack.enter_context(closing(pair.begin("/who"))).getresponse())["pid"]] += 1
            return len(shares) == 2 and min(shares.values()) > 10

        wait_for(both_have_many, "the other process to get lasting connections")


def test_a_limit_is_the_whole_servers(pair):
    with ExitStack() as stack:
        assert len({hold(stack, pair)[1] for _ in range(3)}) == 2
        assert [pair.fetch("/hold")[0] for _ in range(2)] == [429, 429]
    pair.wait_until(held=0)


def test_a_secret_reaches_the_processes_but_not_their_command_lines(pair):
    assert json.loads(pair.fetch("/who")[1])["secret"] == "sesame"
    for pid in children(pair.process.pid):
        assert b"sesame" not in Path(f"/proc/{pid}/cmdline").read_bytes()


def test_a_dead_process_is_replaced_and_releases_its_share_until_it_dies_too_often():
    with toy() as server, ExitStack() as stack:
        survivor = who(server)
        _, victim = hold(stack, server)
        calls = server.metric("calls_total")
        for death in (1, 2):
            os.kill(victim, signal.SIGKILL)
            wait_for(lambda death=death: server.log().count("serves again") == death, "the replacement")
            assert f"(pid {victim}) ended on signal 9" in server.log()
            (victim,) = {who(server) for _ in range(2)} - {survivor}
            assert (server.metric("held"), server.metric("calls_total")) == (0, calls + 2 * death)
        os.kill(victim, signal.SIGKILL)
        assert server.process.wait(WAIT_SECONDS) == 1
        assert "has died 3 times" in server.log().splitlines()[-1]
        assert not is_running(survivor)


def test_a_process_that_stands_still_is_killed_and_none_outlives_the_supervisor():
    with toy(1, setting="supervisor.SILENT_SECONDS = 2") as server:
        with suppress(ConnectionError):
            server.fetch("/freeze")
        wait_for(lambda: "was unresponsive for 2 s" in server.log(), "the log")
        pid = who(server)  # The connection waits for the replacement.
        os.kill(pid, signal.SIGSTOP)  # It can no longer notice anything by itself.
        server.process.kill()
        wait_for(lambda: not is_running(pid), "the front process to end")


def test_a_process_that_stands_still_with_the_lock_holds_up_no_other_and_no_shutdown():
    with toy(shutdown_timeout=0, setting="supervisor.EXIT_SECONDS = 1") as server, ExitStack() as stack:
        stack.enter_context(closing(server.begin("/freeze")))
        wait_for(lambda: "Frozen" in server.log(), "the freeze")
        sockets = []

        def two_in_a_row_are_answered():
            sockets.append(stack.enter_context(closing(server.begin("/who"))).sock)
            time.sleep(0.2)
            return len(select.select(sockets[-2:], [], [], 0.2)[0]) == 2

        wait_for(two_in_a_row_are_answered, "the frozen process to lose its turn")
        assert len({who(server) for _ in range(100)}) == 1
        server.process.terminate()
        assert server.process.wait(WAIT_SECONDS) == 0


def test_all_processes_drain_together_when_each_gets_the_signal():
    with toy() as server, ExitStack() as stack:
        connection, _ = hold(stack, server)
        pids = children(server.process.pid)
        for pid in (*pids, server.process.pid):
            os.kill(pid, signal.SIGINT)
        wait_for(lambda: "requests in flight: 1" in server.log(), "the drain")
        assert [server.refusal("/who")[1]["code"] for _ in range(4)] == ["shutting_down"] * 4
        assert server.metric("held") == 1
        connection.close()
        assert server.process.wait(WAIT_SECONDS) == 0
        assert not any(map(is_running, pids))


def test_the_drain_has_a_deadline():
    with toy(1, shutdown_timeout=0.1) as server, ExitStack() as stack:
        hold(stack, server)
        server.process.terminate()
        assert server.process.wait(WAIT_SECONDS) == 0


def test_a_failure_in_one_process_ends_the_server():
    with toy() as server:
        server.fetch("/fail")
        assert server.process.wait(WAIT_SECONDS) == 1
        assert server.log().endswith("error: the toy broke\n")
