// NCCL's host RMA API. It needs no kernel: the stream writes and awaits words that a proxy thread watches.
#include "window.h"

namespace job {
namespace {

void awaitSignalOfAll(const Communicator &comm) {
  std::vector<ncclWaitSignalDesc_t> signals;
  for (int peer = 0; peer < comm.ranks; peer++) signals.push_back({.opCnt = 1, .peer = peer, .sigIdx = 0, .ctx = 0});
  MUST(ncclWaitSignal(signals.size(), signals.data(), comm.handle, comm.stream));
  MUST(comm.wait());
}

void putToAll(const Communicator &comm, const Window &source, const Window &target) {
  MUST(ncclGroupStart());
  for (int peer = 0; peer < comm.ranks; peer++) {
    MUST(ncclPutSignal(source.data + peer * source.blockCount, source.blockCount, elementType, peer, target.handle, comm.rank * target.blockSize, 0,
                       0, 0, comm.handle, comm.stream));
  }
  MUST(ncclGroupEnd());
}

// A barrier of signals without data.
void signalAll(const Communicator &comm) {
  for (int peer = 0; peer < comm.ranks; peer++) MUST(ncclSignal(peer, 0, 0, 0, comm.handle, comm.stream));
  awaitSignalOfAll(comm);
}

}  // namespace

void hostRMA(const Rank &rank) {
  Communicator comm = Communicator::init(rank, "job");
  uint64_t seed = 0;
  for (size_t count : sizesOption("sizes", "1,1001,300001")) {
    Window source(comm, count);
    Window target(comm, count);
    for (size_t round = 0; round < option("rounds", 3); round++) {
      source.fill(++seed);
      putToAll(comm, source, target);
      awaitSignalOfAll(comm);
      target.expectBlocksOfAll(seed, "rank " + std::to_string(comm.rank) + ", ncclPutSignal");
      signalAll(comm);
    }
  }
  comm.destroy();
}

}  // namespace job
