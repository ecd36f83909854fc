"""Runs one function on every rank, in threads or in processes."""

import multiprocessing.forkserver
import os
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from shunter import ep

WAIT_SECONDS = 20  # Seconds.


def in_threads(function, by_rank):
    with ThreadPoolExecutor(len(by_rank)) as threads:
        futures = [threads.submit(function, item) for item in by_rank]
    # The other ranks then time out, so a failure of another kind is the one to show.
    for future in sorted(futures, key=lambda future: isinstance(future.exception(), ep.RankFailure)):
        future.result()
    return [future.result() for future in futures]


def thread_groups(ranks, device="cpu", **options):
    return ep.Group.of_threads(ranks, device=device, **{"startup_timeout": WAIT_SECONDS} | options)


def thread_exchanges(groups, **options):
    return in_threads(lambda group: ep.Exchange(group, **{"timeout": WAIT_SECONDS} | options), groups)


def _serve(rank, ranks, store, pipe, function, arguments):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "SHUNTER_EP_TIMEOUT": str(WAIT_SECONDS)}
    torch.set_num_threads(1)
    try:
        timeout = timedelta(seconds=WAIT_SECONDS)
        dist.init_process_group("gloo", f"file://{store}", timeout, world_size=ranks, rank=rank)
        pipe.send((function(*arguments), None))
    except BaseException:
        pipe.send((None, f"rank {rank}: {traceback.format_exc()}"))
    pipe.poll(3 * WAIT_SECONDS)  # Its peers may still need it. The parent ends it.


def start_fork_server():
    """Importing torch takes seconds, so one process does it for all ranks. This call does not wait for it."""
    multiprocessing.set_forkserver_preload(["torch"])
    multiprocessing.forkserver.ensure_running()


def in_processes(ranks, function, *arguments, timeout=3 * WAIT_SECONDS):
    """Each is a rank of the default gloo group. Returns their results, with "died" for one that did."""
    start_fork_server()
    context = multiprocessing.get_context("forkserver")
    processes, pipes = [], []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(ranks):
                ours, theirs = context.Pipe()
                task = (rank, ranks, f"{folder}/store", theirs, function, arguments)
                process = context.Process(target=_serve, args=task, daemon=True)
                process.start()
                processes.append(process)
                theirs.close()
                pipes.append(ours)
            outcomes = [_outcome(rank, pipe, timeout) for rank, pipe in enumerate(pipes)]
        finally:
            for process in processes:
                process.kill()
                process.join()
    failures = [failure for _, failure in outcomes if failure]
    assert not failures, "\n".join(failures)
    return [result for result, _ in outcomes]


def _outcome(rank, pipe, timeout):
    try:
        return pipe.recv() if pipe.poll(timeout) else (None, f"rank {rank} is still running")
    except (EOFError, ConnectionResetError):
        return "died", None
