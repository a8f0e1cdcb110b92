// How the bytes of a transfer reach memory, and in which order a poller can see them.
//
// In fast mode they land at once, in rising order. In seeded mode a write may be torn: some
// of its pieces land, and the rest after a delay. A piece is an aligned line of 128 bytes that
// the write covers, on which NCCL's LL128 relies, and elsewhere an aligned word.
#include "nic.h"

enum { LINE = 128, WIDE = 16, WORD = 8 };

static size_t corrupt_from = SIZE_MAX;

void simnic_corrupt(size_t least) { corrupt_from = least; }

// Programs that poll a flag behind its data rely on this order, which memcpy does not promise.
// Like a NIC, it is hidden from ThreadSanitizer: memory that is polled is written without a lock.
__attribute__((no_sanitize("thread"))) void land(char *to, const char *from, size_t size) {
  size_t at = 0;
  for (; at + WIDE <= size; at += WIDE) {
    atomic_thread_fence(memory_order_release);
    memmove(to + at, from + at, WIDE);
  }
  atomic_thread_fence(memory_order_release);
  if (at + WORD <= size) memmove(to + at, from + at, WORD), at += WORD;
  atomic_thread_fence(memory_order_release);
  if (at + WORD / 2 <= size) memmove(to + at, from + at, WORD / 2), at += WORD / 2;
  for (; at < size; at++) __atomic_store_n(to + at, from[at], __ATOMIC_RELEASE);
  if (size >= corrupt_from) to[size / 2] ^= 1;
}

static size_t piece_at(const char *to, size_t left) {
  if ((uintptr_t)to % LINE == 0 && left >= LINE) return LINE;
  size_t word = WORD - (uintptr_t)to % WORD;
  return word < left ? word : left;
}

void land_part(struct span target, const char *from, size_t size, uint64_t tear, enum part part) {
  size_t prefix = tear % size;
  for (size_t at = 0, piece; at < size; at += piece) {
    piece = piece_at(target.bytes + at, size - at);
    bool early = target.any_order ? scramble(tear + at) >> 63 : at + piece <= prefix;
    if (early == (part == EARLY_PART)) land(target.bytes + at, from + at, piece);
  }
}
