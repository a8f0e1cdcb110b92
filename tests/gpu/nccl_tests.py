#!/usr/bin/env python3
"""Runs a build of nccl-tests with Keel and with NCCL's built-in transports, and compares them.

NCCL_TESTS names the directory of a build made with MPI=1. Without --launcher, two ranks
share GPU 0 of this machine, which checks the data but says little about speed.
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import keel_run
from keel_run import Failure


@dataclass(frozen=True)
class Test:
    program: str
    flags: tuple[str, ...] = ()
    gin: bool = False


TESTS = {
    "allreduce": Test("all_reduce_perf"),
    "alltoall": Test("alltoall_perf"),
    "gin": Test("alltoall_perf", ("-R", "2", "-D", "3"), gin=True),
}


@dataclass(frozen=True)
class Row:
    """The out-of-place figures of one size."""

    size: int
    microseconds: float
    bus_bandwidth: float


def parse(output: str) -> list[Row]:
    """Returns the table's rows, or raises Failure unless it is complete, checked and right."""
    rows = []
    for line in output.splitlines():
        # size, count, type, redop, root; then time, algbw, busbw, #wrong out of place and in place.
        match = re.match(r"\s*(\d+)\s+\d+\s+[a-z]\w*\s+[a-z]+\s+-?\d+((?:\s+\S+){8})", line)
        if not match:
            continue
        time, _, bus, wrong, _, _, _, wrong_in_place = match[2].split()
        # An alltoall is never checked in place.
        if wrong != "0" or wrong_in_place not in ("0", "N/A"):
            raise Failure(f"wrong or unchecked data: {' '.join(line.split())}")
        rows.append(Row(int(match[1]), float(time), float(bus)))
    verdict = re.search(r"^# Out of bounds values : (.*)", output, re.MULTILINE)
    if not rows or not verdict:
        raise Failure("nccl-tests printed no complete table")
    if verdict[1].split() != ["0", "OK"]:
        raise Failure(f"out of bounds values: {verdict[1]}")
    return rows


def compare(title: str, ours: list[Row], theirs: list[Row]) -> str:
    if [row.size for row in ours] != [row.size for row in theirs]:
        raise Failure(f"{title}: the two runs cover different sizes")
    lines = [f"\n### {title}\n", "| Size (B) | Keel (µs) | Built-in (µs) | Keel (GB/s) | Built-in (GB/s) | Speed-up |"]
    lines.append("|--:" * 6 + "|")
    for a, b in zip(ours, theirs):
        ratio = f"{b.microseconds / a.microseconds:.2f}" if a.microseconds else ""
        cells = (a.size, a.microseconds, b.microseconds, a.bus_bandwidth, b.bus_bandwidth, ratio)
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def find_program(test: Test) -> Path:
    directory = os.environ.get("NCCL_TESTS")
    if not directory:
        raise Failure("set NCCL_TESTS to the directory of an nccl-tests build made with MPI=1")
    for path in (Path(directory, test.program), Path(directory, "build", test.program)):
        if os.access(path, os.X_OK):
            return path.resolve()
    raise Failure(f"{directory} has no {test.program}: build nccl-tests there with make MPI=1")


def run(args: argparse.Namespace, name: str, plugin: Path | None) -> list[Row]:
    test = TESTS[name]
    logs = keel_run.new_log_directory(args.logs, f"{name}-{'keel' if plugin else 'builtin'}")
    settings = keel_run.settings(plugin, logs)
    if plugin and test.gin:
        settings["NCCL_GIN_TYPE"] = "2"
    rank = [str(find_program(test)), *shlex.split(args.sizes), "-g", "1", "-c", "1", *test.flags]
    if not args.launcher:
        settings |= keel_run.ONE_GPU | {"NCCL_TESTS_DEVICE": "0"}
        rank = ["sh", "-c", 'NCCL_HOSTID=keel-$$ exec "$@"', "sh", *rank]
    launcher = shlex.split(args.launcher or "mpirun -np 2")
    if not shutil.which(launcher[0]):
        raise Failure(f"{launcher[0]} is not on PATH: install MPI, or give --launcher")
    # Launchers differ in which variables they pass on, so the settings travel in the command.
    command = [*launcher, "env", *(f"{key}={value}" for key, value in settings.items()), *rank]
    output = launch(command, args.timeout, logs / "output.txt")
    keel_run.check_logs(logs, keel=plugin is not None, gin=test.gin)
    try:
        return parse(output)
    except Failure as failure:
        raise Failure(f"{logs / 'output.txt'}: {failure}") from failure


def launch(command: list[str], timeout: float, output: Path) -> str:
    with output.open("w") as file, subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT) as process:
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            # Not SIGKILL, on which a launcher would leave its ranks behind.
            process.terminate()
            raise Failure(f"still running after {timeout:g} s; see {output}") from None
    if status:
        raise Failure(f"{shlex.join(command)} ended with status {status}; see {output}")
    return output.read_text(errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    keel_run.add_arguments(parser)
    parser.add_argument("--launcher", help="starts one rank for each GPU, such as 'srun -N 2 --ntasks-per-node 8'")
    parser.add_argument("--sizes", default="-b 8 -e 128M -f 2", help="nccl-tests' flags (default: %(default)s)")
    parser.add_argument("--tests", nargs="+", choices=TESTS, default=list(TESTS), help="gin needs GPUDirect RDMA")
    args = parser.parse_args()
    plugin = keel_run.find_plugin(args.plugin)
    for name in args.tests:
        find_program(TESTS[name])
    for name in args.tests:
        print(compare(name, run(args, name, plugin), run(args, name, None)), flush=True)
    print("\nPASSED: no wrong data, and NCCL's log shows Keel in use")


if __name__ == "__main__":
    keel_run.exit_with(main)
