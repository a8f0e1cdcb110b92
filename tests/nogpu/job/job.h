// A CUDA program that uses NCCL through its public API, and checks every element that it gets back.
#pragma once

#include <nccl.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace job {

using Clock = std::chrono::steady_clock;
using Element = uint32_t;
using Elements = std::vector<Element>;
constexpr ncclDataType_t elementType = ncclUint32;

// Prints one line, and ends the process with status 1.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char *format, ...);

// The status of a process that has found wrong data.
constexpr int wrongDataStatus = 3;

void require(ncclResult_t result, const char *call);
void require(cudaError_t result, const char *call);
#define MUST(call) job::require(call, #call)

// Prints a "name value" line, for the Go package to read.
void report(const std::string &name, double value);

// The KEY=VALUE arguments. Lists have commas, and a number may end in K or M.
std::string textOption(const std::string &key, const std::string &otherwise);
size_t option(const std::string &key, size_t otherwise);
std::vector<std::string> listOption(const std::string &key, const std::string &otherwise);
std::vector<size_t> sizesOption(const std::string &key, const std::string &otherwise);

// A thread or a process of the job. Ranks meet through files in a directory, which no fault of the network disturbs.
struct Rank {
  int number;
  int count;
  bool isThread;

  void post(const std::string &name, const std::string &content = "") const;
  std::optional<std::string> look(const std::string &name) const;
  std::string await(const std::string &name) const;
  // Waits until the first so many ranks have come to the barrier of this name.
  void barrier(const std::string &name, int ranks) const;
};

// A communicator, with a stream of its own. It must be destroyed or aborted.
struct Communicator {
  // The first so many ranks all call this with the same name.
  static Communicator init(const Rank &rank, const std::string &name, int ranks);
  static Communicator init(const Rank &rank, const std::string &name) { return init(rank, name, rank.count); }
  explicit Communicator(ncclComm_t handle);

  // Waits until the stream is idle, NCCL reports an error, or the caller gives up, which is ncclInProgress.
  ncclResult_t wait(const std::function<bool()> &giveUp = nullptr) const;
  void destroy();
  void abort();

  ncclComm_t handle;
  cudaStream_t stream;
  int rank;
  int ranks;
};

// GPU memory.
class Buffer {
 public:
  explicit Buffer(size_t count);
  Buffer(const Buffer &) = delete;
  ~Buffer();

  void write(const Elements &elements);
  // Fails unless the buffer begins with these elements.
  void expect(const Elements &wanted, const std::string &what) const;

  Element *data;
  size_t size;  // in bytes
};

// Elements that differ with the seed, the rank and their position.
Elements pattern(uint64_t seed, int rank, size_t count);

// One of NCCL's operations. Its count is that of one rank's block, where the buffer has a block for each rank.
struct Operation {
  struct Call {
    const Communicator &comm;
    const Element *input;
    Element *output;
    size_t count;
    int root;
  };

  static const Operation &named(const std::string &name);

  const char *name;
  bool inputHasBlocks;
  bool outputHasBlocks;
  ncclResult_t (*launch)(const Call &call);
  // What a rank gets, given all ranks' inputs. Nothing, if its output is not written.
  Elements (*expected)(const std::vector<Elements> &inputs, const Call &call);
};

// One operation on fresh data, with its buffers.
class Trial {
 public:
  Trial(const Communicator &comm, const Operation &operation, size_t count, uint64_t seed);

  ncclResult_t launch() const;
  void check() const;
  // Launches, waits and checks.
  void run() const;
  // The same, with the buffers registered.
  void runRegistered() const;

 private:
  size_t countOf(bool hasBlocks) const { return call.count * (hasBlocks ? call.comm.ranks : 1); }
  Elements inputOf(int rank) const;
  Elements untouchedOutput() const;

  const Operation &operation;
  uint64_t seed;
  Operation::Call call;
  Buffer input;
  Buffer output;
};

// Runs each operation of ops= at each size of sizes=.
void runRound(const Communicator &comm, uint64_t round);

// Runs rounds, at least one, until rank 0 finds the condition true.
void runRoundsUntil(const Communicator &comm, const std::function<bool()> &enough);

// Loads and configures the simulated NIC if nic= names its hardware, and at the end reports what it has seen.
void startSimulatedNIC();
void reportSimulatedNIC();

// The scenarios, which main.cc describes.
void collectives(const Rank &rank);
void steps(const Rank &rank);
void driven(const Rank &rank);
void lives(const Rank &rank);
void killed(const Rank &rank);
void shrink(const Rank &rank);
void flaps(const Rank &rank);
void portEvent(const Rank &rank);
void hostRMA(const Rank &rank);
void windowThenCollectives(const Rank &rank);
void gin(const Rank &rank);
void perf(const Rank &rank);
void touchGPUMemory(const Rank &rank);
void callMissingFunction(const Rank &rank);

}  // namespace job
