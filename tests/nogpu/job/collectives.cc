// The scenarios of a healthy job.
#include <thread>

#include "job.h"

namespace job {
namespace {

// All ranks must stop after the same round.
bool agreeWithRank0(const Communicator &comm, bool opinion) {
  Buffer word(1);
  word.write({opinion});
  MUST(ncclBroadcast(word.data, word.data, 1, elementType, 0, comm.handle, comm.stream));
  MUST(comm.wait());
  Element decision;
  MUST(cudaMemcpy(&decision, word.data, sizeof decision, cudaMemcpyDefault));
  return decision;
}

// Splits off the ranks of each parity, in reverse order, and runs a round there and then in the parent.
void split(const Communicator &parent, bool shareResources) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.splitShare = shareResources;
  ncclComm_t handle;
  MUST(ncclCommSplit(parent.handle, parent.rank % 2, -parent.rank, &handle, &config));
  Communicator child(handle);
  if (child.ranks > 1) runRound(child, 1);
  runRound(parent, 2);
  child.destroy();
}

// Rank 0 stays out of an operation, so that the others abort with their requests open.
void abortInFlight(const Rank &rank, Communicator &comm) {
  Trial stuck(comm, Operation::named("alltoall"), 1 << 18, 0);
  if (comm.rank != 0) MUST(stuck.launch());
  rank.barrier("launched", rank.count);
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  comm.abort();
}

}  // namespace

void runRound(const Communicator &comm, uint64_t round) {
  uint64_t seed = option("seed", 0) + (round << 16);
  for (size_t count : sizesOption("sizes", "1,1001,70001")) {
    for (const std::string &name : listOption("ops", "allreduce,allgather,reducescatter,broadcast,reduce,sendrecv,alltoall")) {
      Trial trial(comm, Operation::named(name), count, seed++);
      if (option("register", 0)) {
        trial.runRegistered();
      } else {
        trial.run();
      }
    }
  }
}

void runRoundsUntil(const Communicator &comm, const std::function<bool()> &enough) {
  for (uint64_t round = 1;; round++) {
    runRound(comm, round);
    if (agreeWithRank0(comm, comm.rank == 0 && enough())) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(option("pause_ms", 0)));
  }
}

void collectives(const Rank &rank) {
  Communicator comm = Communicator::init(rank, "job");
  runRound(comm, 0);
  rank.post("running." + std::to_string(rank.number));
  if (size_t seconds = option("seconds", 0)) {
    auto end = Clock::now() + std::chrono::seconds(seconds);
    runRoundsUntil(comm, [end] { return Clock::now() >= end; });
  }
  comm.destroy();
}

// NCCL unloads the plugin with a process's last communicator, and loads it again for the next.
void lives(const Rank &rank) {
  Communicator first = Communicator::init(rank, "first");
  runRound(first, 0);
  split(first, false);
  split(first, true);
  first.destroy();
  rank.barrier("destroyed", rank.count);

  Communicator second = Communicator::init(rank, "second");
  runRound(second, 3);
  rank.barrier("checked", rank.count);
  abortInFlight(rank, second);
  rank.barrier("aborted", rank.count);

  Communicator third = Communicator::init(rank, "third");
  runRound(third, 4);
  third.destroy();
}

}  // namespace job
