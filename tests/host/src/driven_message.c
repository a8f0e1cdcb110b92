#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "driven.h"

static uint64_t mix(uint64_t x) {
  x = (x ^ x >> 31) * 0xd6e8feb86659fd93;
  return x ^ x >> 32;
}

static uint64_t key_of(const struct mesh *mesh, struct message m) {
  uint64_t route = (uint64_t)(mesh->serial << 24 | m.sender << 16 | m.receiver << 8 | m.link);
  return mix(mix(route << 32 | m.step));
}

// A round begins with a full slot. The others are of every magnitude, and some are empty.
size_t message_size(const struct mesh *mesh, struct message m) {
  uint64_t key = key_of(mesh, m);
  if (m.step % STEPS == 0) return mesh->slot_size;
  return (key >> 8) % mesh->slot_size >> (key & 1 ? 0 : key % 16);
}

// The eight bytes from an offset on.
static uint64_t word_at(uint64_t key, size_t offset) { return mix(key + offset); }

static size_t word_size(size_t size, size_t offset) {
  return size - offset < sizeof(uint64_t) ? size - offset : sizeof(uint64_t);
}

void message_write(const struct mesh *mesh, struct message m, char *to) {
  uint64_t key = key_of(mesh, m);
  size_t size = message_size(mesh, m);
  for (size_t offset = 0; offset < size; offset += sizeof(uint64_t))
    memcpy(to + offset, &(uint64_t){word_at(key, offset)}, word_size(size, offset));
}

void message_check(const struct mesh *mesh, struct message m, const char *arrived, size_t size) {
  uint64_t key = key_of(mesh, m);
  size_t sent = message_size(mesh, m), offset = 0;
  while (offset < size && !memcmp(arrived + offset, &(uint64_t){word_at(key, offset)}, word_size(size, offset)))
    offset += sizeof(uint64_t);
  if (size == sent && offset >= size) return;
  fprintf(stderr, "keel-host: message %" PRIu64 " from rank %d to %d has %zu bytes of %zu, right up to byte %zu\n", m.step,
          m.sender, m.receiver, size, sent, offset);
  _exit(EXIT_WRONG_DATA);
}
