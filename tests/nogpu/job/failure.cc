// The scenarios in which a rank fails: mostly the last one dies, and the others go on.
#include <csignal>
#include <thread>

#include "job.h"

namespace job {
namespace {

// A thread cannot be killed alone, so it aborts its communicator instead.
void die(const Rank &rank, Communicator &comm) {
  rank.post("dying");
  if (!rank.isThread) raise(SIGKILL);
  comm.abort();
}

// Connects every pair first, since NCCL hangs if a peer dies before that.
Communicator connected(const Rank &rank) {
  Communicator comm = Communicator::init(rank, "job");
  runRound(comm, 0);
  rank.barrier("connected", rank.count);
  return comm;
}

}  // namespace

// An error reaches only those with a request open to the dead rank, which in an alltoall is everyone. A transport
// that does not notice is given patience_ms=, which stands in for the watchdog of a real job.
void killed(const Rank &rank) {
  int survivors = rank.count - 1;
  Communicator comm = connected(rank);
  if (rank.number == survivors) {
    rank.barrier("launched", rank.count);
    return die(rank, comm);
  }
  Trial doomed(comm, Operation::named("alltoall"), 1 << 18, 0);
  MUST(doomed.launch());
  rank.barrier("launched", rank.count);
  rank.await("dying");
  auto limit = Clock::now() + std::chrono::milliseconds(option("patience_ms", 1000));
  ncclResult_t result = comm.wait([limit] { return Clock::now() > limit; });
  if (result == ncclSuccess) fail("an alltoall ended well without one of its ranks");
  report("noticed." + std::to_string(rank.number), result != ncclInProgress);
  rank.barrier("noticed", survivors);
  comm.abort();

  // One rank alone would not use the network.
  if (survivors == 1) return;
  Communicator smaller = Communicator::init(rank, "smaller", survivors);
  runRound(smaller, 1);
  smaller.destroy();
}

void shrink(const Rank &rank) {
  int victim = rank.count - 1;
  Communicator comm = connected(rank);
  if (rank.number == victim) return die(rank, comm);
  Trial doomed(comm, Operation::named("alltoall"), 1 << 18, 0);
  rank.await("dying");
  MUST(doomed.launch());
  std::this_thread::sleep_for(std::chrono::milliseconds(option("patience_ms", 1000)));

  ncclComm_t handle;
  MUST(ncclCommShrink(comm.handle, &victim, 1, &handle, nullptr, NCCL_SHRINK_ABORT));
  Communicator smaller(handle);
  comm.abort();
  runRound(smaller, 1);
  smaller.destroy();
}

// A training loop, steered by files in the meeting directory. "delay.N" has the milliseconds that rank N spends in its
// own code before each step, and while "hang.N" exists it stays there. "abort" is the watchdog. Until that
// comes, a rank that has met an error stays as it is, so that it can be looked at.
void steps(const Rank &rank) {
  using std::chrono::milliseconds;
  std::string own = "." + std::to_string(rank.number);
  Communicator comm = connected(rank);
  Trial step(comm, Operation::named(textOption("op", "allreduce")), option("elements", 1 << 18), 0);
  rank.post("running" + own);
  for (ncclResult_t result = ncclSuccess; result == ncclSuccess;) {
    std::this_thread::sleep_for(milliseconds(option("compute_ms", 0) + atoi(rank.look("delay" + own).value_or("0").c_str())));
    while (rank.look("hang" + own)) std::this_thread::sleep_for(milliseconds(10));
    result = step.launch();
    if (result == ncclSuccess) result = comm.wait([&rank] { return rank.look("abort").has_value(); });
  }
  rank.await("abort");
  comm.abort();
}

}  // namespace job
