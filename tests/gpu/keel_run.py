"""What the GPU scripts share: the settings of a run, and the proof that Keel carried it."""

from __future__ import annotations

import argparse
import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NAME = "Keel"

# Two processes on one GPU. Each also needs an NCCL_HOSTID of its own, so that NCCL
# takes them for separate hosts and sends everything through the network.
ONE_GPU = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_SOCKET_IFNAME": "lo"}


class Failure(Exception):
    """A run that could not start, or that proves nothing."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plugin", type=Path, default=ROOT / "build/lib/libnccl-net-keel.so", help="Keel's library")
    parser.add_argument("--logs", type=Path, default=ROOT / "build/out", help="a directory that every rank can write")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each run")


def find_plugin(path: Path) -> Path:
    if not path.is_file():
        raise Failure(f"{path} does not exist: run make, or give --plugin")
    return path.resolve()


def new_log_directory(parent: Path, name: str) -> Path:
    """Each run gets its own, so that an old log never vouches for it."""
    parent.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=f"{name}.", dir=parent)).resolve()


def settings(plugin: Path | None, logs: Path) -> dict[str, str]:
    """Selects Keel, or with no plugin NCCL's built-in transports."""
    common = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET", "NCCL_DEBUG_FILE": f"{logs}/%h.%p.log"}
    if plugin is None:
        return common | {"NCCL_NET_PLUGIN": "none", "NCCL_GIN_PLUGIN": "none", "NCCL_RMA_PLUGIN": "none"}
    # By name, since NCCL 2.27 takes no path.
    libraries = os.pathsep.join(filter(None, [str(plugin.parent), os.environ.get("LD_LIBRARY_PATH")]))
    return common | {"NCCL_NET_PLUGIN": plugin.name, "LD_LIBRARY_PATH": libraries, "NCCL_NET": NAME}


def check_logs(logs: Path, *, keel: bool, gin: bool = False) -> None:
    """Raises Failure unless NCCL's own lines show the intended network, in every rank."""
    texts = {path: path.read_text(errors="replace") for path in sorted(logs.glob("*.log"))}
    if len(texts) < 2:
        raise Failure(f"{logs} holds the logs of {len(texts)} ranks, where at least 2 must have run")
    for path, text in texts.items():
        networks = set(re.findall(r"Using network (\S+)", text))
        if not networks or any((name == NAME) != keel for name in networks):
            wanted = NAME if keel else "a built-in network"
            raise Failure(f"{path}: NCCL used {', '.join(sorted(networks)) or 'no network'}, not {wanted}")
        if keel and gin and not _serves_one_sided(text):
            raise Failure(f"{path}: NCCL did not give GIN to {NAME}; look there for lines with GIN/Plugin or RMA/Plugin")
    # NCCL names a network even when NVLink or shared memory then carries everything.
    if keel and not gin and not any(f"via NET/{NAME}/" in text for text in texts.values()):
        raise Failure(f"{logs}: {NAME} was loaded, but no channel went through it")


def _serves_one_sided(log: str) -> bool:
    # From 2.30.7 NCCL layers GIN over the RMA table. Before, it takes the plugin's GIN table.
    if assigned := re.findall(r"RMA/Plugin: Assigned plugin (\S+) to comm", log):
        return set(assigned) == {NAME}
    return re.search(rf"Assigned GIN plugin {NAME} to comm|GIN/Plugin: Assigned plugin {NAME} ", log) is not None


def exit_with(main: Callable[[], None]) -> None:
    try:
        main()
    except Failure as failure:
        sys.exit(f"FAILED: {failure}")
