#include "layout.h"

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <unordered_map>

#include "../cuda/standin.h"

namespace nogpu {
namespace {

// A line of the file is a name and two numbers: a member's first bit and its bits, or a constant and 0.
struct Entry {
  int64_t value;
  int64_t bits;
};

using Entries = std::unordered_map<std::string, Entry>;

const Entries &entries() {
  static const Entries *all = [] {
    const char *path = getenv("NOGPU_LAYOUT");
    std::ifstream file(path ? path : "");
    if (!file) fatal("NOGPU_LAYOUT does not name a file with the layout of NCCL's structs");
    auto *read = new Entries;
    std::string name;
    Entry entry;
    while (file >> name >> entry.value >> entry.bits) (*read)[name] = entry;
    return read;
  }();
  return *all;
}

const Entry &entryOf(const std::string &name) {
  if (!declared(name)) fatal("this release of NCCL has no %s", name.c_str());
  return entries().at(name);
}

}  // namespace

bool declared(const std::string &name) { return entries().contains(name); }

int64_t constant(const std::string &name) { return entryOf(name).value; }

std::string renamed(const std::string &name, const std::string &former) { return declared(name) ? name : former; }

Member::Member(const std::string &path) : firstBit(entryOf(path).value), bits(entryOf(path).bits) {}

void *Member::reached(uint64_t address) { return reach(reinterpret_cast<const void *>(address)); }

uint64_t Member::operator()(const void *object) const {
  size_t shift = firstBit % 8;
  uint64_t word = 0;
  memcpy(&word, in(object), (shift + bits + 7) / 8);
  return bits == 64 ? word : word >> shift & ((uint64_t(1) << bits) - 1);
}

}  // namespace nogpu
