// A receive, from NCCL's call to the sender's ring:
//
//  1. keel_irecv checks the arguments, and posts the buffers as one group.
//  2. The group is submitted at once, or with others at the next test: see post_group.
//  3. keel_make_credits gives each waiting group its lanes, makes sure that each of those has a receive
//     posted for the sender's immediate, and puts a credit for each buffer in this end's ring.
//  4. keel_post_credits copies them to the sender's ring in one write, or two where the ring wraps.
//
// complete.c goes on from there. On TCP, Go does steps 3 and 4 in its own way. After a receive into GPU memory:
//
//  5. keel_iflush has each NIC read a byte of it back, which PCI orders behind that NIC's writes.
#include <stddef.h>
#include <string.h>

#include "net.h"

// Step 1.

// NCCL may offer more room than it has registered, and never fills it.
static inline uint64_t room_of(const struct keel_region *region, const void *data, size_t offered) {
  uint64_t room = offered < INT32_MAX ? offered : INT32_MAX;
  uint64_t registered = region ? region->addr + region->size - (uintptr_t)data : room;
  return room < registered ? room : registered;
}

INLINE int irecv(struct keel_net *c, int n, void **data, const size_t *sizes, const int *tags, struct keel_region **regions,
                 struct keel_message **request) {
  int result;
  if (!admit(c, KEEL_RECEIVE, &result)) return result;
  if (RARELY((uint32_t)n - 1 >= c->max_width)) return keel_reject(&c->head, KEEL_BAD_COUNT, (uint64_t)n, c->max_width, 0);
  for (int i = 0; i < n; i++) {
    result = check_region(c, regions ? regions[i] : NULL, (uintptr_t)data[i], sizes[i] > 0);
    if (RARELY(result)) return result;
  }
  // A caller that is told to retry need not test meanwhile.
  if (RARELY(!has_room(c, (uint32_t)n))) return keel_net_try_progress(c);
  struct keel_message *members[KEEL_BUFFERS];
  for (int i = 0; i < n; i++) {
    struct keel_region *region = regions && sizes[i] ? regions[i] : NULL;
    members[i] = new_message(c, KEEL_RECEIVE, data[i], room_of(region, data[i], sizes[i]), tags ? tags[i] : 0, region);
    if (i == 0) *request = members[0];
  }
  return post_group(c, members, (uint32_t)n, 0);
}

APART int irecv_group(struct keel_net *c, int n, void **data, const size_t *sizes, const int *tags, struct keel_region **regions,
                      struct keel_message **request) {
  return irecv(c, n, data, sizes, tags, regions, request);
}

// This compiles irecv twice, since a group of one needs none of its loops.
int keel_irecv(struct keel_net *c, int n, void **data, const size_t *sizes, const int *tags, struct keel_region **regions,
               struct keel_message **request) {
  *request = NULL;
  return n == 1 ? irecv(c, 1, data, sizes, tags, regions, request) : irecv_group(c, n, data, sizes, tags, regions, request);
}

// Step 3.

// Receives have no buffers, since the data comes by RDMA writes. They are posted for as many groups at a time as may be unfinished.
APART bool post_receives(struct keel_net *c, uint32_t index) {
  struct keel_net_lane *lane = &c->lanes[index];
  uint64_t id = index << KEEL_ID_BITS | KEEL_ID_RECEIVE;
  struct ibv_recv_wr chain[KEEL_RECV_GROUPS];
  for (int i = 0; i < KEEL_RECV_GROUPS; i++) chain[i] = (struct ibv_recv_wr){.wr_id = id, .next = &chain[i + 1]};
  chain[KEEL_RECV_GROUPS - 1].next = NULL;
  struct ibv_recv_wr *refused;
  int result = ibv_post_recv(lane->qp, chain, &refused);
  if (RARELY(result)) {
    keel_bad_post(&c->head, KEEL_BAD_RECEIVE, lane->qp, id, result);
    return false;
  }
  lane->receives = KEEL_RECV_GROUPS;
  return true;
}

INLINE bool claim_receive(struct keel_net *c, uint32_t index) {
  if (RARELY(!c->lanes[index].receives) && !post_receives(c, index)) return false;
  c->lanes[index].receives--;
  return true;
}

APART bool assign_several(struct keel_net *c, struct keel_recv_group *g) {
  uint32_t turn = c->turn;
  uint64_t lanes = 0;
  for (uint32_t stripe = 0; stripe < c->stripes; stripe++) {
    if (!claim_receive(c, turn)) return false;
    lanes |= 1ull << turn;
    turn = turn + 1 == c->nlanes ? 0 : turn + 1;
  }
  g->lanes = lanes;
  c->turn = turn;
  return true;
}

// Gives a group the next lanes in turn, and reports whether each has a receive for it.
INLINE bool assign_lanes(struct keel_net *c, struct keel_recv_group *g) {
  if (c->nlanes > 1) return assign_several(c, g);
  g->lanes = 1;
  return claim_receive(c, 0);
}

// The credit is stored in whole words, which the stamp can read back without waiting for the stores to retire.
INLINE void make_credit(struct keel_net *c, const struct keel_message *m, uint32_t width, uint32_t first_lane, uint32_t position) {
  _Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && offsetof(struct keel_credit, size) == 8 &&
                     offsetof(struct keel_credit, tag) == 12 && offsetof(struct keel_credit, width) == 48 &&
                     offsetof(struct keel_credit, first_lane) == 49 && offsetof(struct keel_credit, stripes) == 50 &&
                     offsetof(struct keel_credit, position) == 52,
                 "the words below are struct keel_credit");
  static const uint32_t no_keys[KEEL_NICS];
  struct keel_credit *credit = credit_at(c, position);
  keel_word *words = (keel_word *)credit;
  words[0] = m->addr;
  words[1] = m->size | (uint64_t)(uint32_t)m->tag << 32;
  memcpy(credit->rkeys, m->region ? m->region->rkeys : no_keys, sizeof credit->rkeys);
  words[6] = width | first_lane << 8 | c->stripes << 16 | (uint64_t)position << 32;
  credit->stamp = keel_stamp(words);
}

// Returns how many credits it has made, from the position of the first group that was waiting. If a receive
// cannot be posted, Go has paused or failed the connection, and none counts.
INLINE uint32_t make_credits(struct keel_net *c) {
  uint32_t seq = c->submitted;
  uint32_t count = 0;
  for (uint32_t posted = LOAD(c->posted); seq != posted; seq++) {
    struct keel_recv_group *g = group_at(c, seq);
    uint32_t first_lane = c->turn;
    if (!assign_lanes(c, g)) return 0;
    uint32_t position = g->position;
    for (const struct keel_message *m = g->first; m; m = next_of(m)) make_credit(c, m, g->width, first_lane, position++);
    count += g->width;
  }
  STORE(c->submitted, seq);
  return count;
}

uint32_t keel_make_credits(struct keel_net *c) { return make_credits(c); }

// Step 4.

// Most of these writes are unsignalled. The few that are not free the send queue, and bound how far it fills.
INLINE void write_credits(struct keel_net *c, struct keel_wr *w, uint32_t at, uint32_t count) {
  const struct keel_net_lane *lane = &c->lanes[0];
  uint32_t *signalled = &c->counters[KEEL_CREDIT_WRITES];
  uint32_t size = count * sizeof(struct keel_credit);
  set_wr(w, IBV_WR_RDMA_WRITE, (uintptr_t)signalled, (uintptr_t)&c->rings->credits[at], lane->lkey, size);
  set_remote(w, lane->peer_rings + at * sizeof(struct keel_credit), lane->rkey);
  if (size <= lane->max_inline) w->wr.send_flags = IBV_SEND_INLINE;
  if (RARELY(++c->credit_writes % KEEL_SIGNAL_EVERY == 0)) {
    w->wr.send_flags |= IBV_SEND_SIGNALED;
    STORE(*signalled, *signalled + 1);
  }
}

void keel_post_credits(struct keel_net *c) {
  if (RARELY(c->counters[KEEL_CREDIT_WRITES] >= KEEL_MAX_SIGNALLED)) return;
  uint32_t at = group_at(c, c->submitted)->position % KEEL_CREDITS;
  uint32_t count = make_credits(c);
  if (RARELY(!count)) return;
  struct keel_wr chain[2];
  struct keel_wr *last = chain;
  if (RARELY(at + count > KEEL_CREDITS)) {
    write_credits(c, last++, at, KEEL_CREDITS - at);
    count -= KEEL_CREDITS - at;
    at = 0;
  }
  write_credits(c, last, at, count);
  post_chain(&c->head, c->lanes[0].qp, chain, last);
}

// Step 5.

void keel_post_flush(struct keel_net *c, struct keel_message *m) {
  // Go fails the flush if no other path will follow, and otherwise posts it again on that.
  if (RARELY(c->flushless)) {
    enter(&c->head, KEEL_STALLED_FLUSH, &(struct keel_detail){0});
    return;
  }
  uint32_t reads = 0;
  for (uint32_t pair = 0; pair < c->head.ncqs; pair++) reads += c->loopbacks[pair].qp != NULL;
  STORE(m->r.pending, reads);
  for (uint32_t pair = 0; reads; pair++) {
    const struct keel_loopback *loopback = &c->loopbacks[pair];
    if (!loopback->qp) continue;
    reads--;
    struct keel_wr read;
    set_wr(&read, IBV_WR_RDMA_READ, (uintptr_t)&m->r.pending, loopback->sink, loopback->lkey, 1);
    set_remote(&read, m->addr, m->region->rkeys[pair]);
    read.wr.send_flags = IBV_SEND_SIGNALED;
    if (!post_chain(&c->head, loopback->qp, &read, &read)) return;
  }
}

// One read behind the last write flushes them all. A NULL request means finished, and not
// retry, so this call waits for the owner word.
int keel_iflush(struct keel_net *c, int n, void **data, const int *sizes, struct keel_region **regions, struct keel_message **request) {
  *request = NULL;
  if (RARELY(keel_forked)) return KEEL_USAGE;
  int last = n - 1;
  while (last >= 0 && !(sizes[last] > 0 && regions && regions[last] && regions[last]->needs_flush)) last--;
  if (last < 0) return KEEL_OK;
  if (c->flushes == KEEL_RECV_GROUPS) return keel_reject(&c->head, KEEL_TOO_MANY_FLUSHES, KEEL_RECV_GROUPS, 0, 0);
  int result = check_region(c, regions[last], (uintptr_t)data[last], 1);
  if (result) return result;
  lock(&c->head);
  STORE(c->flushes, c->flushes + 1);
  *request = new_message(c, KEEL_READBACK, data[last], 1, 0, regions[last]);
  keel_post_flush(c, *request);
  unlock(&c->head);
  return KEEL_OK;
}
