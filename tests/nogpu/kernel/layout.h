// NCCL's private structs, as its own debug information lays them out. They change between releases,
// so nothing here declares them. The Go package writes the layout to the file that NOGPU_LAYOUT names.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace nogpu {

// The value of an enumerator, or the size of a struct.
int64_t constant(const std::string &name);
// Whether this release has the constant, or the member.
bool declared(const std::string &name);
// The name, or the one that it had in the releases that lack it.
std::string renamed(const std::string &name, const std::string &former);

// A member, by a path such as "ncclDevWorkColl.cbd.countLo".
class Member {
 public:
  explicit Member(const std::string &path);
  // A member that reads as 0 in the releases that lack it.
  static Member optional(const std::string &path) { return declared(path) ? Member(path) : Member(); }

  // Its value, without a sign. The object may lie in GPU memory.
  uint64_t operator()(const void *object) const;

  // Its value, if it is a pointer, at the address that a kernel reaches.
  template <typename T = char>
  T *follow(const void *object) const {
    return static_cast<T *>(reached((*this)(object)));
  }

  // Its own address, as for an array or a word that is written.
  template <typename T = char>
  T *in(const void *object) const {
    return static_cast<T *>(reached(reinterpret_cast<uint64_t>(object) + firstBit / 8));
  }

  size_t size() const { return bits / 8; }

 private:
  Member() = default;
  static void *reached(uint64_t address);

  size_t firstBit = 0;
  size_t bits = 0;
};

}  // namespace nogpu
