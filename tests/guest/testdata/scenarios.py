"""What Python programs do to a library in their process. Usage: scenarios.py SCENARIO LIBRARY"""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from plugin import Connection, NcclError, Plugin, warnings


def exchange(plugin: Plugin, messages: int = 20) -> None:
    connection = Connection(plugin)
    connection.exchange(messages)
    connection.close()


def refused(action: Callable[[], object]) -> None:
    try:
        action()
    except NcclError:
        return
    raise AssertionError(f"{action} succeeded")


def settings(path: str) -> None:
    good = os.environ["NCCL_KEEL_TRANSPORT"]
    os.environ["NCCL_KEEL_TRANSPORT"] = "set-before-load"
    plugin = Plugin(path)
    refused(plugin.init)
    assert "set-before-load" in warnings[-1], warnings
    os.environ["NCCL_KEEL_TRANSPORT"] = good
    exchange(plugin.init())
    plugin.close()
    os.environ["NCCL_KEEL_TRANSPORT"] = "set-between-inits"
    refused(Plugin(path).init)
    assert "set-between-inits" in warnings[-1], warnings


def threads(path: str) -> None:
    every = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(every)})
    plugin = Plugin(path).init()
    os.sched_setaffinity(0, every)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(exchange, [plugin] * 8))
    plugin.close()


def fork(path: str) -> None:
    plugin = Plugin(path).init()
    connection = Connection(plugin)
    heap = bytearray(b"intact") * 1000

    def load_data() -> None:
        signal.alarm(10)
        assert heap == b"intact" * 1000
        refused(connection.post_receive)
        refused(plugin.init)

    with ThreadPoolExecutor(1) as pool:
        for _ in range(5):
            traffic = pool.submit(connection.exchange, 50)
            worker = multiprocessing.get_context("fork").Process(target=load_data)
            worker.start()
            subprocess.run(["true"], check=True)
            worker.join()
            assert worker.exitcode == 0, worker.exitcode
            traffic.result()
    connection.close()
    plugin.close()


def signals(path: str) -> None:
    caught: list[int] = []
    signal.signal(signal.SIGURG, lambda number, _: caught.append(number))
    plugin = Plugin(path).init()
    faulthandler.enable()
    signal.signal(signal.SIGALRM, lambda number, _: caught.append(number))
    signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
    while len(caught) < 100:
        exchange(plugin)
    signal.setitimer(signal.ITIMER_REAL, 0)
    os.kill(os.getpid(), signal.SIGURG)
    exchange(plugin)
    assert caught.count(signal.SIGURG) == 1, f"SIGURG was sent once and came {caught.count(signal.SIGURG)} times"

    # Python ignores SIGPIPE, and must go on getting an exception in its place.
    reader, writer = os.pipe()
    os.close(reader)
    try:
        os.write(writer, b"x")
    except BrokenPipeError:
        pass

    signal.signal(signal.SIGINT, signal.default_int_handler)
    connection = Connection(plugin)
    waiting = connection.post_receive()
    try:
        threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()
        while not connection.finished(waiting):
            continue
        raise AssertionError("a receive finished with no send")
    except KeyboardInterrupt:
        connection.close()
    plugin.close()


def stderr(path: str) -> None:
    os.close(2)
    plugin = Plugin(path).init()
    refused(lambda: plugin.call("getProperties", -1, bytes(512)))
    exchange(plugin)
    plugin.close()


def reload(path: str) -> None:
    def live() -> None:
        plugin = Plugin(path).init()
        exchange(plugin, 2)
        plugin.close()

    descriptors = []
    for _ in range(20):
        with ThreadPoolExecutor(1) as fresh_thread:
            fresh_thread.submit(live).result()
        descriptors.append(len(os.listdir("/proc/self/fd")))
    assert len(set(descriptors)) == 1, descriptors


def exit(path: str) -> None:
    plugin = Plugin(path).init()
    busy, waiting = Connection(plugin), Connection(plugin)
    waiting.post_receive()
    threading.Thread(target=busy.exchange, args=(1 << 30,), daemon=True).start()
    exchange(plugin)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
