// The memory of the one-sided scenarios, which all do an alltoall.
#pragma once

#include "job.h"

namespace job {

// A buffer that all ranks have registered, with a block for each of them.
class Window : public Buffer {
 public:
  Window(const Communicator &comm, size_t blockCount)
      : Buffer(blockCount * comm.ranks), blockCount(blockCount), blockSize(blockCount * sizeof(Element)), comm(comm) {
    MUST(ncclCommWindowRegister(comm.handle, data, size, &handle, NCCL_WIN_COLL_SYMMETRIC));
    if (!handle) fail("NCCL made no window");
  }
  ~Window() { MUST(ncclCommWindowDeregister(comm.handle, handle)); }

  void fill(uint64_t seed) { write(pattern(seed, comm.rank, blockCount * comm.ranks)); }

  // Fails unless each block holds what its rank, after fill, had for this one.
  void expectBlocksOfAll(uint64_t seed, const std::string &what) const {
    std::vector<Elements> inputs;
    for (int rank = 0; rank < comm.ranks; rank++) inputs.push_back(pattern(seed, rank, blockCount * comm.ranks));
    expect(Operation::named("alltoall").expected(inputs, {comm, nullptr, nullptr, blockCount, 0}), what);
  }

  ncclWindow_t handle = nullptr;
  size_t blockCount;
  size_t blockSize;

 private:
  const Communicator &comm;
};

}  // namespace job
