#!/usr/bin/env python3
"""Runs checked PyTorch collectives through Keel, between two processes on one GPU.

It passes only if every element is right and NCCL's log shows that Keel carried the
data. The processes take turns on the GPU, so there are no timings. NCCL_PROTO=LL,
LL128 or Simple selects a protocol.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import keel_run
from keel_run import Failure

RANKS = 2
COUNTS = (1, 31, 1 << 10, (1 << 16) + 1, 1 << 20, 1 << 23)  # elements for each peer


def require_gpu() -> None:
    try:
        import torch
        import torch.distributed as dist
    except ImportError as error:
        raise Failure(f"PyTorch is needed: {error}") from error
    if not (torch.cuda.is_available() and dist.is_nccl_available()):
        raise Failure("PyTorch sees no GPU, or was built without NCCL")


def run_rank(rank: int, logs: Path) -> None:
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(0)
    dist.init_process_group("nccl", init_method=f"file://{logs}/store", rank=rank, world_size=RANKS)
    peer = 1 - rank

    # Tensors are made and checked on the CPU, so that NCCL's are the only kernels. The stand-in for CUDA runs no others.
    def data(owner: int, count: int) -> torch.Tensor:
        return (torch.arange(count, dtype=torch.int32) + count) * (owner + 1)

    def zeros(count: int) -> torch.Tensor:
        return torch.zeros(count, dtype=torch.int32).cuda()

    def check(name: str, got: torch.Tensor, want: torch.Tensor) -> None:
        if wrong := int((got.cpu() != want).sum()):
            raise Failure(f"rank {rank}: {name}: {wrong} of {want.numel()} elements are wrong")
        if rank == 0:
            print(f"{name:>15} {want.numel() * want.element_size():>10} B  ok", flush=True)

    for count in COUNTS:
        whole = RANKS * count
        inputs = [data(owner, whole) for owner in range(RANKS)]
        total = inputs[0] + inputs[1]
        share = slice(rank * count, (rank + 1) * count)
        mine = inputs[rank].cuda()

        dist.all_reduce(result := inputs[rank].cuda())
        check("all_reduce", result, total)
        dist.broadcast(result := inputs[rank].cuda(), src=1)
        check("broadcast", result, inputs[1])
        dist.all_gather_into_tensor(result := zeros(whole), mine[:count])
        check("all_gather", result, torch.cat([each[:count] for each in inputs]))
        dist.reduce_scatter_tensor(result := zeros(count), mine)
        check("reduce_scatter", result, total[share])
        dist.all_to_all_single(result := zeros(whole), mine)
        check("all_to_all", result, torch.cat([each[share] for each in inputs]))
        result = zeros(whole)
        for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, mine, peer), dist.P2POp(dist.irecv, result, peer)]):
            work.wait()
        check("send and recv", result, inputs[peer])
    dist.destroy_process_group()


def supervise(ranks: list[subprocess.Popen[bytes]], timeout: float) -> None:
    """Waits for all ranks. Once one fails the others would wait for it, so they are ended."""
    deadline = time.monotonic() + timeout
    try:
        while any(statuses := [rank.poll() for rank in ranks]) or None in statuses:
            if any(statuses):
                raise Failure(f"a rank failed: the exit statuses are {statuses}")
            if time.monotonic() > deadline:
                raise Failure(f"the ranks were still running after {timeout:g} s")
            time.sleep(0.05)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    keel_run.add_arguments(parser)
    parser.add_argument("--built-in", action="store_true", help="use NCCL's own transports, to tell Keel's faults from the machine's")
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank is not None:
        run_rank(args.rank, args.logs)
        return

    plugin = None if args.built_in else keel_run.find_plugin(args.plugin)
    require_gpu()
    logs = keel_run.new_log_directory(args.logs, "torch")
    print(f"NCCL's logs go to {logs}", flush=True)
    env = os.environ | keel_run.ONE_GPU | keel_run.settings(plugin, logs)
    command = [sys.executable, __file__, "--logs", str(logs), "--rank"]
    ranks = [subprocess.Popen([*command, str(i)], env=env | {"NCCL_HOSTID": f"keel-{i}"}) for i in range(RANKS)]
    supervise(ranks, args.timeout)
    keel_run.check_logs(logs, keel=not args.built_in)
    print(f"PASSED: every element is right, and {'NCCL' if args.built_in else 'Keel'} carried the data")


if __name__ == "__main__":
    keel_run.exit_with(main)
