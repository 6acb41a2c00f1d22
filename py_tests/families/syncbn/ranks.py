"""Worker processes that stay up between tests, since each takes seconds to start."""

import datetime
import multiprocessing
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

TIMEOUT_SECONDS = 300


def _serve(connection):
    torch.set_num_threads(1)
    while job := connection.recv():
        function, arguments, group = job
        try:
            torch.manual_seed(0)
            torch.compiler.reset()
            dist.init_process_group(
                **group, timeout=datetime.timedelta(seconds=TIMEOUT_SECONDS / 2)
            )
            function(group["rank"], *arguments)
            connection.send(None)
        except BaseException:
            connection.send(traceback.format_exc())
        connection.recv()  # the group must outlive the slowest rank's work
        if dist.is_initialized():
            # Freed one job later. torch 2.6 joins gloo's threads with the GIL held, and deadlocks
            # if one of them is still releasing a tensor.
            _retired = dist.group.WORLD
            dist.destroy_process_group()
        connection.send("ready")


class Ranks:
    def __init__(self):
        self._workers = []

    def run(self, world_size, function, *arguments, backend="gloo"):
        """Calls function(rank, *arguments) on each rank of a new default group."""
        while len(self._workers) < world_size:
            self._start_worker()
        connections = [connection for _, connection in self._workers[:world_size]]
        with tempfile.TemporaryDirectory() as folder:
            group = {"backend": backend, "init_method": Path(folder, "rendezvous").as_uri()}
            for rank, connection in enumerate(connections):
                connection.send(
                    (function, arguments, group | {"rank": rank, "world_size": world_size})
                )
            try:
                for rank, connection in enumerate(connections):
                    assert connection.poll(TIMEOUT_SECONDS), f"rank {rank} hangs"
                    error = connection.recv()
                    assert error is None, f"on rank {rank}:\n{error}"
                for connection in connections:
                    connection.send("done")
                for rank, connection in enumerate(connections):
                    assert connection.poll(TIMEOUT_SECONDS), f"rank {rank} hangs in leaving"
                    connection.recv()
            except BaseException:
                self.close()
                raise

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers.clear()

    def _start_worker(self):
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,))
        process.start()
        theirs.close()
        self._workers.append((process, ours))
