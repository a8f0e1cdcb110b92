// Numbered objects. The slot that has been free for longest is reused first, so that a
// stale pointer, key or number stays wrong for as long as possible.
#include "nic.h"

void *table_take(struct table *table, size_t size) {
  struct object *object = table->oldest_free, identity = {.live = true};
  if (object) {
    table->oldest_free = object->next_free;
    identity.slot = object->slot;
    identity.generation = object->generation + 1;
  } else {
    size_t whole_lines = (size + CACHE_LINES - 1) / CACHE_LINES * CACHE_LINES;
    if (table->used == SLOTS - 1 || !(object = aligned_alloc(CACHE_LINES, whole_lines))) return NULL;
    identity.slot = ++table->used;
    table->slots[identity.slot] = object;
  }
  memset(object, 0, size);
  *object = identity;
  return object;
}

void table_release(struct table *table, struct object *object) {
  object->live = false;
  *(table->oldest_free ? &table->newest_free->next_free : &table->oldest_free) = object;
  table->newest_free = object;
}

void *table_at(const struct table *table, uint32_t slot) { return table->slots[slot % SLOTS]; }

bool alive(const struct object *object, const char *call) {
  if (!object->live) violation("stale", "%s was given an object that has been destroyed", call);
  return object->live;
}

void *refuse(int error) {
  errno = error;
  return NULL;
}
