// What the files of the stand-in for CUDA share, among themselves and with NCCL's device side.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

struct CUstream_st;

namespace nogpu {

constexpr size_t divideUp(size_t n, size_t unit) { return (n + unit - 1) / unit; }
constexpr size_t roundUp(size_t n, size_t unit) { return divideUp(n, unit) * unit; }

// Prints one line and aborts. The stand-in never guesses at what it does not model.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fatal(const char *format, ...);

// The address at which a kernel reaches what pointer names. The CPU faults on a device pointer,
// and finds its bytes at a fixed distance. Any other pointer is returned as it is.
void *reach(const void *pointer);

template <typename T>
T *reach(T *pointer) {
  return static_cast<T *>(reach(static_cast<const void *>(pointer)));
}

// The GPUs of one process. Ranks that are threads take one each.
constexpr int deviceCount = 8;
int currentDevice();

// Names the host of the calling thread's GPU. Each GPU has a host to itself, so that NCCL sends everything by the network.
uint64_t hostOfCurrentDevice();

// Queues work, which may wait, behind all that the stream holds.
void enqueue(CUstream_st *stream, std::function<void()> work);

// Paces a loop that polls memory. It gives the core away, and sleeps once the wait has grown long.
class Backoff {
 public:
  void pause();
  void reset() { polls = 0; }

 private:
  unsigned polls = 0;
};

// The loaded libnccl: its version as ncclGetVersion gives it, and the address of one of its private symbols.
int ncclVersion();
void *ncclSymbol(const char *name);

// Copies the arguments of one of NCCL's kernels, and returns what runs it.
std::function<void()> prepareKernel(const void *arguments, size_t size);

}  // namespace nogpu
