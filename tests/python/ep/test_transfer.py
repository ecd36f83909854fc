"""`shunter.transfer`: what the bindings add to the engine, whose own suite is in tests/cpp/transfer."""

import gc
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shunter import Error, InvalidInput, Overloaded
from shunter.transfer import MAX_MESSAGE_BYTES, TransferEngine, TransferError

EXAMPLE = Path(__file__).parents[3] / "examples" / "transfer.py"


@pytest.fixture
def sender():
    with TransferEngine("tcp", name="sender") as engine:
        yield engine


@pytest.fixture
def receiver():
    with TransferEngine("tcp", name="receiver") as engine:
        yield engine


def share(owner, buffer, writer):
    return writer.import_region(owner.register(buffer).descriptor)


@pytest.mark.parametrize("provider", ["tcp", "shm"])
def test_the_example_moves_pages_between_two_processes(provider):
    output = subprocess.check_output([sys.executable, EXAMPLE, provider], text=True, timeout=120)
    assert output == "pages now hold [20.0, 0.0, 0.0, 30.0, 0.0, 10.0]\n"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int64])
def test_tensors_are_written_in_place(dtype, device):
    source = torch.arange(300, device=device).reshape(3, 100).to(dtype)
    whole = torch.zeros(5, 100, device=device).to(dtype)
    expected = torch.cat([whole[:2].cpu().float(), source.cpu().float()])
    gpu = 0 if device == "cuda" else None
    with TransferEngine("tcp", gpu=gpu) as sender, TransferEngine("tcp", gpu=gpu) as receiver:
        sender.write(sender.register(source), share(receiver, whole[2:], sender), immediate=2**32 - 1).wait()
        receiver.expect(2**32 - 1).wait()
    assert torch.equal(whole.cpu().float(), expected)


@pytest.mark.gpu
def test_a_gpu_tensor_needs_an_engine_with_a_gpu(sender):
    with pytest.raises(InvalidInput, match="open the engine with gpu=0"):
        sender.register(torch.zeros(4, device="cuda"))


def test_a_write_takes_offsets_and_any_writable_buffer(sender, receiver):
    target = bytearray(b"........")
    source, remote = sender.register(bytearray(b"abcdef")), share(receiver, target, sender)
    sender.write(source, remote, source_offset=4, target_offset=6).wait()
    sender.write(source, remote, source_offset=1, nbytes=3, immediate=0).wait()
    receiver.expect(0).wait()
    assert target == b"bcd...ef"
    assert (source.nbytes, source.staged, remote.nbytes) == (6, False, 8)
    assert (sender.provider, sender.nics, sender.statistics().bytes) == ("tcp", ["lo"], [5])


@settings(max_examples=20)
@given(st.permutations(range(6)), st.integers(0, 3), st.integers(0, 1))
def test_a_paged_write_moves_one_head_of_each_page(places, source_head, target_head):
    source = np.arange(1, 1 + 6 * 4 * 8, dtype=np.int32).reshape(6, 4, 8)
    target = np.zeros((6, 2, 8), np.int32)
    expected = target.copy()
    expected[places, target_head] = source[:, source_head]
    with TransferEngine("local") as sender, TransferEngine("local") as receiver:
        sender.write_pages(
            sender.register(source),
            np.arange(6),
            share(receiver, target, sender),
            places,
            page_bytes=32,
            source_stride=128,
            source_offset=32 * source_head,
            target_stride=64,
            target_offset=32 * target_head,
        ).wait()
    np.testing.assert_array_equal(target, expected)


def test_a_scatter_and_a_barrier_count_and_raise_a_flag(sender, receiver):
    targets = [bytearray(b"...."), bytearray(b"....")]
    group = sender.make_group([share(receiver, target, sender) for target in targets])
    flag = receiver.make_flag()
    counted = receiver.expect(5, 4, flag=flag, flag_value=9)
    sender.scatter(
        sender.register(bytearray(b"abc")), group, [(1, 0, 3, 1), (0, 1, 0, 2)], immediate=5
    ).wait()
    assert (len(group), counted.done(), flag.value) == (2, False, 0)
    sender.barrier(group, 5).wait()
    counted.wait()
    assert (targets, counted.done(), flag.value) == ([b"bc..", b"...a"], True, 9)


def test_a_message_names_its_sender(sender, receiver):
    assert receiver.receive(0) is None
    message = bytes(range(250)) * (MAX_MESSAGE_BYTES // 250)
    sender.send(sender.connect(receiver.address), message).wait()
    peer, received = receiver.receive(30)
    assert (receiver.peer_status(peer).name, received) == ("sender", message)
    receiver.fence(peer).wait()
    receiver.disconnect(peer)
    with pytest.raises(TransferError, match="sender") as raised:
        receiver.send(peer, b"more").wait()
    assert (raised.value.outcome, raised.value.peer) == ("peer_failed", peer)


def test_a_watcher_reports_each_change_once(sender):
    flag = sender.make_flag()
    watcher = sender.watch(flag)
    flag.value = 3
    assert [watcher.wait(30), watcher.wait(0.01)] == [3, None]
    sender.unwatch(flag)
    flag.value = 4
    assert watcher.wait(0.05) is None


@pytest.mark.parametrize("release", ["deregister", "close", "collect"])
def test_a_buffer_lives_exactly_as_long_as_it_is_registered(release):
    engine, array = TransferEngine("local"), np.zeros(64)
    alive, region = weakref.ref(array), engine.register(array)
    del array
    gc.collect()
    assert alive() is not None
    if release == "deregister":
        engine.deregister(region)
    elif release == "close":
        engine.close()
    else:
        del engine
    assert alive() is None


@pytest.mark.parametrize(
    ("buffer", "cause"),
    [
        (np.zeros((4, 4))[:, :2], "axis 0 has stride 4 and not 2"),
        (np.zeros(4)[::-1], "axis 0 has stride -1"),
        (torch.zeros(1).expand(8), "axis 0 has stride 0"),
        (np.frombuffer(b"constant", np.uint8), "writable"),
        (b"constant", "this bytes is not one"),
        ([1, 2, 3], "this list is not one"),
    ],
    ids=["columns", "reversed", "expanded", "read-only", "bytes", "list"],
)
def test_a_buffer_that_would_need_a_copy_is_refused(sender, buffer, cause):
    with pytest.raises(InvalidInput, match=cause):
        sender.register(buffer)


def test_bad_arguments_are_refused_before_anything_is_written(sender, receiver):
    target = np.zeros(8, np.uint8)
    source, remote = sender.register(np.ones(9, np.uint8)), share(receiver, target, sender)
    for refused in (
        lambda: sender.write(source, remote),
        lambda: sender.write(source, remote, source_offset=-(2**63)),
        lambda: sender.write_pages(source, [0, 1], remote, [0], page_bytes=1),
        lambda: sender.scatter(source, sender.make_group([remote]), [(2**32, 0, 0, 1)]),
        lambda: receiver.write(source, remote, nbytes=1),
        lambda: sender.import_region(b"not a descriptor"),
        lambda: sender.send(99, b""),
        lambda: sender.receive(float("nan")),
        lambda: TransferEngine("pigeon"),
    ):
        with pytest.raises(InvalidInput):
            refused()
    assert not target.any()


def test_failures_carry_their_outcome(sender, receiver):
    region = receiver.register(bytearray(4))
    remote = sender.import_region(region.descriptor)
    receiver.deregister(region)
    cancelled = receiver.expect(2)
    assert receiver.reset_counter(2) == 0
    for operation, outcome in (
        (sender.write(sender.register(bytearray(4)), remote), "stale"),
        (receiver.expect(1, timeout=0.01), "timed_out"),
        (cancelled, "cancelled"),
    ):
        with pytest.raises(TransferError) as raised:
            operation.wait()
        assert raised.value.outcome == outcome


def test_a_full_queue_is_overloaded():
    with TransferEngine("local", max_operations=1, max_operations_per_peer=1) as engine:
        engine.expect(1)
        with pytest.raises(Overloaded):
            engine.expect(2)


def test_waits_let_other_threads_run_and_closing_ends_them(receiver):
    with ThreadPoolExecutor(2) as pool:
        waits = [pool.submit(receiver.expect(1).wait), pool.submit(receiver.receive, 30)]
        time.sleep(0.1)
        assert not any(wait.done() for wait in waits)
        receiver.close()
        assert waits[0].exception().outcome == "cancelled"
        assert "closed" in str(waits[1].exception())
    with pytest.raises(Error, match="closed"):
        receiver.make_flag()


def test_ctrl_c_interrupts_a_wait(receiver, request):
    # A shell's background job starts with SIGINT ignored, and Python then installs no handler.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    operation = receiver.expect(1)
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        operation.wait()
    assert not operation.done()


def test_python_exits_with_an_engine_open_and_a_thread_waiting():
    program = """if True:
        import threading, time
        from shunter.transfer import TransferEngine
        engine = TransferEngine("tcp")
        region = engine.register(bytearray(8))
        threading.Thread(target=engine.expect(1).wait, daemon=True).start()
        time.sleep(0.1)
    """
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0
