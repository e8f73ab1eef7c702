"""Runs functions in two real processes, which are the ranks of a gloo group on loopback."""

import datetime
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist

SIZE = 2
PATIENCE = datetime.timedelta(minutes=2)


def join(store, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), PATIENCE, SIZE, rank)


@contextmanager
def started(folder):
    """Gives a function that makes a call on each rank at once, and returns their results."""
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = [
            stack.enter_context(ProcessPoolExecutor(1, spawn, join, (folder / "store", rank)))
            for rank in range(SIZE)
        ]

        def on_each(function, *arguments):
            futures = [pool.submit(function, *arguments) for pool in pools]
            return [future.result() for future in futures]

        yield on_each
        on_each(dist.destroy_process_group)
