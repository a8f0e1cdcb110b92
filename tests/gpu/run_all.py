#!/usr/bin/env python3
"""Runs every check that needs a real GPU, from files already built, and leaves one report.

It needs neither Go nor a network. nccl-tests run only if NCCL_TESTS names a build of them;
the report says so otherwise. A check that fails does not stop the others.
"""

from __future__ import annotations

import argparse
import datetime
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import keel_run
from keel_run import Failure

HERE = Path(__file__).resolve().parent
TORCH_VERSIONS = "import torch; print('PyTorch', torch.__version__, 'CUDA', torch.version.cuda, 'NCCL', torch.cuda.nccl.version())"


@dataclass(frozen=True)
class Step:
    title: str
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)
    # A step that only describes the machine cannot fail the run.
    is_check: bool = True


@dataclass(frozen=True)
class Outcome:
    step: Step
    passed: bool
    output: str

    @property
    def verdict(self) -> str:
        return "passed" if self.passed else "FAILED"


def plan(args: argparse.Namespace) -> list[Step]:
    def script(name: str, *flags: str) -> list[str]:
        shared = ["--plugin", str(args.plugin), "--logs", str(args.logs), "--timeout", str(args.timeout)]
        return [sys.executable, "-B", str(HERE / name), *shared, *flags]

    steps = [
        Step("GPUs", ["nvidia-smi"], is_check=False),
        Step("Versions", [sys.executable, "-c", TORCH_VERSIONS], is_check=False),
        Step("keel doctor", [str(args.keel), "doctor", "--local"], {"NCCL_NET_PLUGIN": str(args.plugin)}, is_check=False),
        Step("PyTorch on NCCL's built-in transports", script("torch_collectives.py", "--built-in")),
        Step("PyTorch through Keel", script("torch_collectives.py")),
    ]
    for protocol in ("Simple", "LL", "LL128"):
        steps.append(Step(f"PyTorch through Keel, {protocol} only", script("torch_collectives.py"), {"NCCL_PROTO": protocol}))
    if os.environ.get("NCCL_TESTS"):
        steps.append(Step("nccl-tests, Keel beside the built-in", script("nccl_tests.py", *shlex.split(os.environ.get("NCCL_TESTS_FLAGS", "")))))
    return steps


def perform(step: Step, timeout: float) -> Outcome:
    """The scripts limit each of their own runs, and end their ranks. Only the other steps need the timeout."""
    try:
        ended = subprocess.run(
            step.command,
            env=os.environ | step.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=None if step.is_check else timeout,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Outcome(step, False, str(error))
    return Outcome(step, ended.returncode == 0, ended.stdout)


def report(outcomes: list[Outcome]) -> str:
    lines = [f"# Keel on a GPU, {datetime.date.today()}", "", "| Check | Result |", "|---|---|"]
    lines += [f"| {each.step.title} | {each.verdict} |" for each in outcomes if each.step.is_check]
    if not os.environ.get("NCCL_TESTS"):
        lines.append("| nccl-tests | not run: NCCL_TESTS names no build |")
    for each in outcomes:
        # Indented, so that no output can end the block.
        lines += ["", f"## {each.step.title}", "", *(f"    {line}" for line in each.output.splitlines())]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    keel_run.add_arguments(parser)
    parser.add_argument("--keel", type=Path, default=keel_run.ROOT / "build/bin/keel", help="Keel's command")
    args = parser.parse_args()
    args.plugin = keel_run.find_plugin(args.plugin)
    args.logs.mkdir(parents=True, exist_ok=True)
    path = args.logs / "report.md"
    outcomes: list[Outcome] = []
    for step in plan(args):
        outcome = perform(step, args.timeout)
        outcomes.append(outcome)
        # After each step, in case the machine is taken away.
        path.write_text(report(outcomes))
        if step.is_check:
            print(f"{outcome.verdict:>6}  {step.title}", flush=True)
    if not all(each.passed for each in outcomes if each.step.is_check):
        raise Failure(f"see {path}")
    print(f"PASSED: see {path}")


if __name__ == "__main__":
    keel_run.exit_with(main)
