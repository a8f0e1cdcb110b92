#include "function.h"

#include <map>
#include <type_traits>
#include <vector>

#include "../cuda/standin.h"
#include "layout.h"

namespace nogpu {
namespace {

// These numbers are part of NCCL's public ABI.
enum Type { int8, uint8, int32, uint32, int64, uint64, float16, float32, float64, bfloat16 };

enum Operation { sum, product, minOrMax };

// NCCL's table has a row for every combination, with the protocol varying fastest. This lists them in its order.
std::vector<Function> rows() {
  using Algorithms = std::vector<Algorithm>;
  std::vector<Function> all = {{Collective::sendRecv, Algorithm::ring, simple, sum, uint8}};
  auto add = [&](Collective collective, const Algorithms &algorithms, int operation = sum, int type = uint8) {
    for (Algorithm algorithm : algorithms)
      for (Protocol protocol : {ll, ll128, simple}) all.push_back({collective, algorithm, protocol, operation, type});
  };
  auto addReducing = [&](Collective collective, const Algorithms &algorithms) {
    for (int operation = 0; operation < constant("ncclNumDevRedOps"); operation++)
      for (int type = 0; type < constant("ncclNumTypes"); type++) add(collective, algorithms, operation, type);
  };
  auto padded = [](Algorithms modelled, size_t count) {
    modelled.resize(count, Algorithm::other);
    return modelled;
  };
  bool hasPat = ncclVersion() >= 22300;
  Algorithms scattering = padded({Algorithm::ring}, hasPat ? 4 : 3);

  add(Collective::allGather, scattering);
  add(Collective::broadcast, {Algorithm::ring});
  if (declared("ncclFuncAllGatherV")) add(Collective::allGatherV, {Algorithm::other});
  addReducing(Collective::allReduce, padded({Algorithm::tree, Algorithm::ring}, 6));
  addReducing(Collective::reduce, {Algorithm::ring});
  addReducing(Collective::reduceScatter, scattering);
  return all;
}

template <typename T>
void combineAs(int operation, char *out, const char *a, const char *b, size_t bytes, uint64_t argument) {
  auto each = [&](auto combine) {
    for (size_t i = 0; i < bytes / sizeof(T); i++)
      reinterpret_cast<T *>(out)[i] = combine(reinterpret_cast<const T *>(a)[i], reinterpret_cast<const T *>(b)[i]);
  };
  // For integers the argument is a mask that turns the order wanted into unsigned less-than. For the rest, its last bit asks for the maximum.
  auto prefers = [argument](T x, T y) {
    if constexpr (std::is_integral_v<T>) return T(x ^ argument) < T(y ^ argument);
    return argument & 1 ? x > y : x < y;
  };
  switch (operation) {
    case sum:
      return each([](T x, T y) { return x + y; });
    case product:
      return each([](T x, T y) { return x * y; });
    case minOrMax:
      return each([&](T x, T y) { return prefers(x, y) ? x : y; });
    default:
      fatal("reduction %d is not implemented", operation);
  }
}

}  // namespace

// Rows share an id when one function serves both, as for signed and unsigned sums.
const Function &Function::byId(unsigned id) {
  static const auto *functions = [] {
    auto *ids = static_cast<const int *>(ncclSymbol("ncclDevFuncRowToId"));
    auto *byId = new std::map<int, Function>;
    for (const Function &row : rows()) byId->emplace(*ids++, row);
    return byId;
  }();
  if (!functions->contains(id)) fatal("NCCL launched the unknown function %u", id);
  return functions->at(id);
}

size_t Function::elementSize() const {
  switch (type) {
    case float16:
    case bfloat16:
      return 2;
    case int32:
    case uint32:
    case float32:
      return 4;
    case int64:
    case uint64:
    case float64:
      return 8;
    default:
      return 1;
  }
}

void Function::combine(char *out, const char *a, const char *b, size_t bytes, uint64_t argument) const {
  switch (type) {
    case int8:
    case uint8:
      return combineAs<uint8_t>(operation, out, a, b, bytes, argument);
    case int32:
    case uint32:
      return combineAs<uint32_t>(operation, out, a, b, bytes, argument);
    case int64:
    case uint64:
      return combineAs<uint64_t>(operation, out, a, b, bytes, argument);
    case float32:
      return combineAs<float>(operation, out, a, b, bytes, argument);
    case float64:
      return combineAs<double>(operation, out, a, b, bytes, argument);
    default:
      fatal("reducing elements of type %d is not implemented", type);
  }
}

}  // namespace nogpu
