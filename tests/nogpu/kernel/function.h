// What a batch's function id stands for: a collective, its algorithm and protocol, and how it combines elements.
#pragma once

#include <cstddef>
#include <cstdint>

namespace nogpu {

enum class Collective { sendRecv, allGather, broadcast, allGatherV, allReduce, reduce, reduceScatter };

enum class Algorithm { ring, tree, other };

// In NCCL's order, which indexes a connection's buffers.
enum Protocol { ll, ll128, simple };

struct Function {
  Collective collective;
  Algorithm algorithm;
  Protocol protocol;
  int operation;  // an ncclDevRedOp_t
  int type;       // an ncclDataType_t; bytes for what does not reduce

  static const Function &byId(unsigned id);

  size_t elementSize() const;
  // Stores a[i] op b[i] in out[i]. The argument is the work's redOpArg.
  void combine(char *out, const char *a, const char *b, size_t bytes, uint64_t argument) const;
};

}  // namespace nogpu
