"""ncclNet_v12_t through ctypes."""

from __future__ import annotations

import _ctypes
import ctypes
import mmap
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_ulong, c_void_p

MEMBERS = (
    "name init devices getProperties listen connect accept regMr regMrDmaBuf deregMr isend irecv iflush test "
    "closeSend closeRecv closeListen getDeviceMr irecvConsumed makeVDevice finalize setNetAttr"
).split()
WARN = 2
HOST_MEMORY = 1
SIZE = 64 << 10

# ctypes has no variadic callbacks. On x86-64 and arm64 Linux the first variable argument
# arrives as a fixed one would, and Keel passes each line there.
Logger = ctypes.CFUNCTYPE(None, c_int, c_ulong, c_char_p, c_int, c_char_p, c_char_p)
warnings: list[str] = []


@Logger
def logger(level: int, _subsystems: int, _file: bytes, _line: int, _format: bytes, text: bytes) -> None:
    if level == WARN:
        warnings.append(text.decode())


class NcclError(Exception):
    pass


class Plugin:
    def __init__(self, path: str) -> None:
        self.library = ctypes.CDLL(path)
        self.table = (c_void_p * len(MEMBERS)).in_dll(self.library, "ncclNetPlugin_v12")
        self.context = c_void_p()

    def call(self, member: str, *args: object) -> None:
        function = ctypes.cast(self.table[MEMBERS.index(member)], Function)
        if result := function(*args):
            raise NcclError(f"{member} gave {result}: {warnings[-1:]}")

    def init(self) -> Plugin:
        self.call("init", byref(self.context), c_uint64(1), byref(c_int(-1)), logger, None)
        return self

    def close(self) -> None:
        self.call("finalize", self.context)
        _ctypes.dlclose(self.library._handle)


class Function(ctypes._CFuncPtr):
    """Takes its argument types from each call, and releases the GIL."""

    _flags_ = ctypes._FUNCFLAG_CDECL
    _restype_ = c_int


class End:
    def __init__(self) -> None:
        self.comm, self.mhandle = c_void_p(), c_void_p()
        self.buffer = mmap.mmap(-1, SIZE)
        self.address = c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(self.buffer)))


class Connection:
    """From this process to itself."""

    def __init__(self, plugin: Plugin) -> None:
        self.call, self.send, self.recv = plugin.call, End(), End()
        handle, listener = ctypes.create_string_buffer(128), c_void_p()
        self.call("listen", plugin.context, 0, handle, byref(listener))
        while not (self.send.comm and self.recv.comm):
            if not self.send.comm:
                self.call("connect", plugin.context, 0, handle, byref(self.send.comm), None)
            if not self.recv.comm:
                self.call("accept", listener, byref(self.recv.comm), None)
        self.call("closeListen", listener)
        for end in (self.send, self.recv):
            self.call("regMr", end.comm, end.address, c_size_t(SIZE), HOST_MEMORY, byref(end.mhandle))

    def post_receive(self) -> c_void_p:
        end, request = self.recv, c_void_p()
        arrays = (byref(end.address), byref(c_size_t(SIZE)), byref(c_int(0)), byref(end.mhandle))
        while not request:
            self.call("irecv", end.comm, 1, *arrays, None, byref(request))
        return request

    def finished(self, request: c_void_p) -> bool:
        done = c_int()
        self.call("test", request, byref(done), None)
        return bool(done)

    def exchange(self, messages: int) -> None:
        for i in range(messages):
            self.send.buffer[:] = bytes([i % 251 + 1]) * SIZE
            pending, end, sent = [self.post_receive()], self.send, c_void_p()
            while not sent:
                self.call("isend", end.comm, end.address, c_size_t(SIZE), 0, end.mhandle, None, byref(sent))
            pending.append(sent)
            while pending := [request for request in pending if not self.finished(request)]:
                continue
            assert self.recv.buffer[:] == self.send.buffer[:], f"message {i} arrived damaged"

    def close(self) -> None:
        for end, close in ((self.send, "closeSend"), (self.recv, "closeRecv")):
            self.call("deregMr", end.comm, end.mhandle)
            self.call(close, end.comm)
