// Times an operation as nccl-tests does: many launches, one wait, and a check of the result.
#include <algorithm>

#include "job.h"

namespace job {
namespace {

void stampOnStream(const Communicator &comm, Clock::time_point *stamp) {
  MUST(cudaLaunchHostFunc(comm.stream, [](void *when) { *static_cast<Clock::time_point *>(when) = Clock::now(); }, stamp));
}

// Small operations are repeated more often, so that every size takes a similar time.
size_t iterationsFor(size_t size) { return std::clamp<size_t>((32 << 20) / size, 5, option("iterations", 200)); }

}  // namespace

// A size is that of the whole buffer. Rank 0 reports the microseconds for each.
void perf(const Rank &rank) {
  Communicator comm = Communicator::init(rank, "job");
  const Operation &operation = Operation::named(textOption("op", "allreduce"));
  size_t blocks = operation.inputHasBlocks || operation.outputHasBlocks ? comm.ranks : 1;
  for (size_t size : sizesOption("sizes", "1K,1M")) {
    size_t count = size / sizeof(Element) / blocks;
    Trial(comm, operation, count, size).run();
    Trial timed(comm, operation, count, size + 1);
    size_t iterations = iterationsFor(size);
    Clock::time_point start;
    Clock::time_point end;
    rank.barrier("ready" + std::to_string(size), rank.count);
    // This one brings the ranks into step.
    MUST(timed.launch());
    stampOnStream(comm, &start);
    for (size_t i = 0; i < iterations; i++) MUST(timed.launch());
    stampOnStream(comm, &end);
    MUST(comm.wait());
    rank.barrier("timed" + std::to_string(size), rank.count);
    timed.check();
    if (comm.rank == 0) report("us_at_" + std::to_string(size), std::chrono::duration<double, std::micro>(end - start).count() / iterations);
  }
  comm.destroy();
}

}  // namespace job
