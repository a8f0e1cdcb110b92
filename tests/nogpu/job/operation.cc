// NCCL's operations, and what each must produce.
#include <algorithm>

#include "job.h"

namespace job {
namespace {

using Call = Operation::Call;
using Inputs = std::vector<Elements>;

Elements sum(const Inputs &inputs) {
  Elements total(inputs[0].size());
  for (const Elements &input : inputs) std::ranges::transform(total, input, total.begin(), std::plus());
  return total;
}

Elements block(const Elements &elements, int index, size_t count) {
  return {elements.begin() + index * count, elements.begin() + (index + 1) * count};
}

// The same block of every rank's input.
Elements gathered(const Inputs &inputs, int index, size_t count) {
  Elements all;
  for (const Elements &input : inputs) std::ranges::copy(block(input, index, count), std::back_inserter(all));
  return all;
}

int previous(const Communicator &comm) { return (comm.rank + comm.ranks - 1) % comm.ranks; }

ncclResult_t passToNext(const Call &c) {
  MUST(ncclGroupStart());
  MUST(ncclSend(c.input, c.count, elementType, (c.comm.rank + 1) % c.comm.ranks, c.comm.handle, c.comm.stream));
  MUST(ncclRecv(c.output, c.count, elementType, previous(c.comm), c.comm.handle, c.comm.stream));
  return ncclGroupEnd();
}

// This is what ncclAlltoAll does, in the releases that have it.
ncclResult_t exchangeBlocks(const Call &c) {
  MUST(ncclGroupStart());
  for (int peer = 0; peer < c.comm.ranks; peer++) {
    MUST(ncclSend(c.input + peer * c.count, c.count, elementType, peer, c.comm.handle, c.comm.stream));
    MUST(ncclRecv(c.output + peer * c.count, c.count, elementType, peer, c.comm.handle, c.comm.stream));
  }
  return ncclGroupEnd();
}

const Operation operations[] = {
    {"allreduce", false, false,
     [](const Call &c) { return ncclAllReduce(c.input, c.output, c.count, elementType, ncclSum, c.comm.handle, c.comm.stream); },
     [](const Inputs &inputs, const Call &) { return sum(inputs); }},
    {"allgather", false, true,
     [](const Call &c) { return ncclAllGather(c.input, c.output, c.count, elementType, c.comm.handle, c.comm.stream); },
     [](const Inputs &inputs, const Call &c) { return gathered(inputs, 0, c.count); }},
    {"reducescatter", true, false,
     [](const Call &c) { return ncclReduceScatter(c.input, c.output, c.count, elementType, ncclSum, c.comm.handle, c.comm.stream); },
     [](const Inputs &inputs, const Call &c) { return block(sum(inputs), c.comm.rank, c.count); }},
    {"broadcast", false, false,
     [](const Call &c) { return ncclBroadcast(c.input, c.output, c.count, elementType, c.root, c.comm.handle, c.comm.stream); },
     [](const Inputs &inputs, const Call &c) { return inputs[c.root]; }},
    {"reduce", false, false,
     [](const Call &c) { return ncclReduce(c.input, c.output, c.count, elementType, ncclSum, c.root, c.comm.handle, c.comm.stream); },
     [](const Inputs &inputs, const Call &c) { return c.comm.rank == c.root ? sum(inputs) : Elements(); }},
    {"sendrecv", false, false, passToNext, [](const Inputs &inputs, const Call &c) { return inputs[previous(c.comm)]; }},
    {"alltoall", true, true, exchangeBlocks, [](const Inputs &inputs, const Call &c) { return gathered(inputs, c.comm.rank, c.count); }},
};

// A few elements behind each output show a write that runs over.
constexpr size_t guardCount = 64;

}  // namespace

const Operation &Operation::named(const std::string &name) {
  for (const Operation &operation : operations)
    if (operation.name == name) return operation;
  fail("there is no operation \"%s\"", name.c_str());
}

Trial::Trial(const Communicator &comm, const Operation &operation, size_t count, uint64_t seed)
    : operation(operation),
      seed(seed),
      call{.comm = comm, .input = nullptr, .output = nullptr, .count = count, .root = int(seed % comm.ranks)},
      input(countOf(operation.inputHasBlocks)),
      output(countOf(operation.outputHasBlocks) + guardCount) {
  call.input = input.data;
  call.output = output.data;
  input.write(inputOf(comm.rank));
  output.write(untouchedOutput());
}

Elements Trial::inputOf(int rank) const { return pattern(seed, rank, countOf(operation.inputHasBlocks)); }

Elements Trial::untouchedOutput() const { return pattern(seed, -1, output.size / sizeof(Element)); }

void Trial::runRegistered() const {
  void *registrations[2];
  MUST(ncclCommRegister(call.comm.handle, input.data, input.size, &registrations[0]));
  MUST(ncclCommRegister(call.comm.handle, output.data, output.size, &registrations[1]));
  run();
  for (void *registration : registrations) MUST(ncclCommDeregister(call.comm.handle, registration));
}

ncclResult_t Trial::launch() const { return operation.launch(call); }

void Trial::check() const {
  Inputs inputs;
  for (int rank = 0; rank < call.comm.ranks; rank++) inputs.push_back(inputOf(rank));
  Elements wanted = untouchedOutput();
  std::ranges::copy(operation.expected(inputs, call), wanted.begin());
  std::string what = "rank " + std::to_string(call.comm.rank) + ", " + operation.name + " of " + std::to_string(call.count);
  output.expect(wanted, what);
  input.expect(inputs[call.comm.rank], what + ", its input");
}

void Trial::run() const {
  require(launch(), operation.name);
  require(call.comm.wait(), operation.name);
  check();
}

}  // namespace job
