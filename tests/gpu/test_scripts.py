"""The scripts' parsing and refusals, against stand-ins. Nothing here needs or shows a GPU."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import keel_run
import nccl_tests
import torch_collectives
from keel_run import Failure

TABLE = """\
# nThread 1 nGpus 1 minBytes 8 maxBytes 1048576 step: 2(factor) warmup iters: 1 iters: 20 validation: 1
#       size         count      type   redop    root     time   algbw   busbw #wrong     time   algbw   busbw #wrong
           8             2     float     sum      -1    20.50    0.00    0.00      0    21.00    0.00    0.00      0
     1048576        262144     float    none      -1   1.2e+03   0.87    0.44      0     1100    0.95    0.48    N/A
# Out of bounds values : 0 OK
# Avg bus bandwidth    : 0.22
"""
USING = "node:1:1 [0] NCCL INFO Using network Keel\n"
CHANNEL = "node:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/Keel/0\n"
RMA = "node:1:1 [0] NCCL INFO RMA/Plugin: Assigned plugin Keel to comm\n"

# Logs as NCCL would under the settings that it is given, unless NETWORK overrides them.
FAKE_PERF = """\
#!/bin/sh
network=${NETWORK:-${NCCL_NET:-Socket}}
{
  echo "Using network $network"
  echo "via NET/$network/0"
  [ "${NCCL_GIN_TYPE:-}" != 2 ] || echo "RMA/Plugin: Assigned plugin $network to comm"
} >"$(dirname "$NCCL_DEBUG_FILE")/$NCCL_HOSTID.log"
cat "$NCCL_TESTS/table"
exit "${STATUS:-0}"
"""
FAKE_MPIRUN = '#!/bin/sh\nshift 2\n"$@" >/dev/null && "$@"\n'


class InDirectory(unittest.TestCase):
    def setUp(self) -> None:
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.dir = Path(directory.name)

    def write(self, name: str, text: str) -> None:
        path = self.dir / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)


class Parsing(unittest.TestCase):
    def test_rows(self) -> None:
        self.assertEqual(nccl_tests.parse(TABLE), [nccl_tests.Row(8, 20.5, 0), nccl_tests.Row(1 << 20, 1200, 0.44)])

    def test_refusals(self) -> None:
        for name, text in {
            "wrong out of place": TABLE.replace("0.44      0", "0.44      3"),
            "wrong in place": TABLE.replace("N/A", "1e+06"),
            "unchecked": TABLE.replace("0.44      0", "0.44    N/A"),
            "out of bounds": TABLE.replace("0 OK", "10 FAILED"),
            "cut short": TABLE.partition("# Out")[0],
            "no rows": "# Out of bounds values : 0 OK\n",
        }.items():
            with self.subTest(name), self.assertRaises(Failure):
                nccl_tests.parse(text)

    def test_comparison(self) -> None:
        ours, theirs = [nccl_tests.Row(8, 10.0, 2.0)], [nccl_tests.Row(8, 20.0, 1.0)]
        self.assertIn("| 8 | 10.0 | 20.0 | 2.0 | 1.0 | 2.00 |", nccl_tests.compare("x", ours, theirs))
        with self.assertRaises(Failure):
            nccl_tests.compare("x", ours, theirs * 2)


class Logs(InDirectory):
    def check(self, first: str, second: str, *, keel: bool = True, gin: bool = False) -> None:
        self.write("a.log", first)
        self.write("b.log", second)
        keel_run.check_logs(self.dir, keel=keel, gin=gin)

    def test_accepted(self) -> None:
        self.check(USING + CHANNEL, USING)
        self.check(USING + RMA, USING + "Assigned GIN plugin Keel to comm\n", gin=True)
        self.check("Using network IB\n", "Using network IB\n", keel=False)

    def test_refused(self) -> None:
        with self.assertRaisesRegex(Failure, "logs of 0 ranks"):
            keel_run.check_logs(self.dir, keel=True)
        with self.assertRaisesRegex(Failure, "used Socket, not Keel"):
            self.check(USING + CHANNEL, "NET/Plugin: Loaded net plugin Keel (v12)\nUsing network Socket\n")
        with self.assertRaisesRegex(Failure, "no channel"):
            self.check(USING, USING)
        with self.assertRaisesRegex(Failure, "did not give GIN"):
            self.check(USING + RMA, USING + RMA.replace("Keel", "RMA_IB_PROXY"), gin=True)
        with self.assertRaisesRegex(Failure, "not a built-in"):
            self.check(USING, USING, keel=False)


class Scripts(InDirectory):
    def setUp(self) -> None:
        super().setUp()
        for name in ("all_reduce_perf", "alltoall_perf"):
            self.write(f"build/{name}", FAKE_PERF)
        self.write("mpirun", FAKE_MPIRUN)
        self.write("table", TABLE)
        self.write("plugin.so", "")

    def script(self, name: str, *args: str, **settings: str) -> subprocess.CompletedProcess[str]:
        command = [sys.executable, str(Path(__file__).with_name(name)), "--plugin", "plugin.so", "--logs", "logs", *args]
        env = {"PATH": f"{self.dir}:{os.defpath}", "PYTHONPATH": str(self.dir), "NCCL_TESTS": str(self.dir)} | settings
        return subprocess.run(command, cwd=self.dir, env=env, capture_output=True, text=True, timeout=60, check=False)

    def refuses(self, reason: str, name: str, *args: str, **settings: str) -> None:
        result = self.script(name, *args, **settings)
        self.assertEqual(result.returncode, 1)
        self.assertRegex(result.stderr, f"^FAILED: .*{reason}")
        self.assertNotIn("PASSED", result.stdout)

    def test_nccl_tests_passes(self) -> None:
        result = self.script("nccl_tests.py")
        self.assertRegex(result.stdout, r"(?s)### allreduce.*### alltoall.*### gin.*PASSED", result.stderr)

    def test_nccl_tests_refuses(self) -> None:
        self.refuses("set NCCL_TESTS", "nccl_tests.py", NCCL_TESTS="")
        self.refuses("has no all_reduce_perf", "nccl_tests.py", NCCL_TESTS=str(self.dir / "logs"))
        self.refuses("run make", "nccl_tests.py", "--plugin", "absent.so")
        self.refuses("not on PATH", "nccl_tests.py", "--launcher", "absent -n 2")
        self.refuses("used Socket, not Keel", "nccl_tests.py", NETWORK="Socket")
        self.refuses("status 3", "nccl_tests.py", STATUS="3")
        self.write("table", TABLE.replace("N/A", "7"))
        self.refuses("wrong or unchecked", "nccl_tests.py")
        self.write("mpirun", "#!/bin/sh\nexec sleep 30\n")
        self.refuses("still running", "nccl_tests.py", "--timeout", "0.1")

    def test_torch_refuses(self) -> None:
        self.write("torch/__init__.py", "raise ImportError('absent')")
        self.refuses("PyTorch is needed", "torch_collectives.py")
        self.write("torch/distributed.py", "")
        self.write("torch/__init__.py", "class cuda:\n    is_available = staticmethod(lambda: False)")
        self.refuses("no GPU", "torch_collectives.py")

    def test_the_report_has_every_check_although_some_fail(self) -> None:
        self.write("torch/__init__.py", "raise ImportError('absent')")
        self.refuses("see logs/report.md", "run_all.py")
        report = (self.dir / "logs/report.md").read_text()
        self.assertIn("| PyTorch through Keel, LL128 only | FAILED |", report)
        self.assertIn("PyTorch is needed", report)
        self.assertIn("| nccl-tests, Keel beside the built-in | passed |", report)
        self.refuses("see logs/report.md", "run_all.py", NCCL_TESTS="")
        self.assertIn("| nccl-tests | not run", (self.dir / "logs/report.md").read_text())

    def test_a_failed_rank_ends_the_other(self) -> None:
        ranks = [subprocess.Popen(["sleep", "30"]), subprocess.Popen(["false"])]
        with self.assertRaisesRegex(Failure, "a rank failed"):
            torch_collectives.supervise(ranks, 20)
        self.assertIsNotNone(ranks[0].returncode)


if __name__ == "__main__":
    unittest.main()
