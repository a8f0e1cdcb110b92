// Two scenarios that must crash. They show that the stand-in lets nothing pass unseen.
#include "job.h"

namespace job {

void touchGPUMemory(const Rank &) {
  Buffer buffer(1);
  buffer.write({1});
  report("touched", *static_cast<volatile Element *>(buffer.data));
}

// With one rank, NCCL scales an average in a kernel of its own, which it starts with cudaLaunchKernel.
void callMissingFunction(const Rank &rank) {
  Communicator comm = Communicator::init(rank, "job", 1);
  Buffer buffer(1);
  MUST(ncclAllReduce(buffer.data, buffer.data, 1, ncclFloat, ncclAvg, comm.handle, comm.stream));
}

}  // namespace job
