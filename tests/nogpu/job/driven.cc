// Ranks that take each step on command, as those of keel-host's scenario of the same name do.
// tests/host/src/driven.c describes the exchange.
#include <cstdio>

#include "job.h"

namespace job {

// NCCL connects ranks in the first operation that needs them. So "listen" makes a communicator, and has no handles to
// give, and "connect" runs its first round.
void driven(const Rank &rank) {
  int descriptor = 3 + (rank.isThread ? rank.number : 0);
  FILE *commands = fdopen(descriptor, "r");
  if (!commands) fail("descriptor %d must be a socket that brings commands", descriptor);
  std::vector<Communicator> comms;
  uint64_t round = 0;
  for (std::string command; command != "close"; dprintf(descriptor, "\n")) {
    char word[16];
    if (fscanf(commands, "%15s", word) != 1) fail("the driver is gone");
    command = word;
    if (command == "listen") {
      comms.push_back(Communicator::init(rank, "job" + std::to_string(comms.size())));
    } else if (command == "connect" && !comms.empty()) {
      runRound(comms.back(), round++);
    } else if (command == "round") {
      for (const Communicator &comm : comms) runRound(comm, round++);
    } else if (command == "close") {
      for (Communicator &comm : comms) comm.destroy();
    } else if (command != "hello") {
      fail("cannot obey \"%s\"", word);
    }
  }
}

}  // namespace job
