// A send, from NCCL's call to the NIC:
//
//  1. keel_isend checks the arguments.
//  2. It looks for the credits of the oldest unfilled receive. Until they have all arrived, NCCL is told to retry.
//  3. The send takes the first unfilled buffer with its tag. The last one to do so posts the group.
//  4. The group is submitted at once, or with others at the next test: see post_group.
//  5. keel_post_sends builds one chain of writes for each lane that the waiting groups use, and posts it.
//     A group's last write on a lane has an immediate, which completes the receive. Only a chain's last write is signalled.
//     On several pairs of NICs, each carries a share of the message. The shares are even unless Go has set others.
//     A message that is more than a port takes in one write goes in pieces, all but the last ahead of its group.
//
// complete.c goes on from there. On TCP there are no credits, and Go does step 5.
#include <stddef.h>

#include "net.h"

// Step 2.

static inline bool has_begun_to_arrive(const struct keel_net *c, uint32_t position) {
  return LOAD(credit_at(c, position)->position) == position;
}

INLINE bool arrived(const struct keel_net *c, uint32_t position) {
  const struct keel_credit *credit = credit_at(c, position);
  return has_begun_to_arrive(c, position) && keel_stamp((const keel_word *)credit) == LOAD(credit->stamp);
}

// Returns the width of the oldest unfilled receive once all its credits are there, or else 0.
APART uint32_t offered_width(const struct keel_net *c) {
  if (!arrived(c, c->position)) return 0;
  uint32_t width = credit_at(c, c->position)->width;
  if (RARELY(width > KEEL_BUFFERS)) return 0;
  for (uint32_t i = 1; i < width; i++)
    if (!arrived(c, c->position + i)) return 0;
  return width;
}

// Step 3. If recovery reissues a credit meanwhile, all that is read of it before step 5 stays the same.

// Reports whether a send may go to a credit's buffer, perhaps cut to fit.
static inline bool fits(const struct keel_net *c, const struct keel_credit *credit, size_t *size) {
  if (RARELY(*size > credit->size) && c->truncates) *size = credit->size;
  return *size <= credit->size;
}

COLD APART int refuse_oversize(struct keel_net *c, const struct keel_credit *credit, size_t size) {
  return keel_report(&c->head, keel_reject(&c->head, KEEL_OVERSIZE, size, credit->size, 0));
}

// For a receive of several buffers.
APART int fill_group(struct keel_net *c, void *data, size_t size, int tag, struct keel_region *region, struct keel_message **request) {
  uint32_t filled = c->filled;
  uint32_t width = filled ? c->filling_width : offered_width(c);
  uint32_t i = (uint32_t)__builtin_ctz(~filled);
  while (i < width && (filled >> i & 1 || credit_at(c, c->position + i)->tag != tag)) i++;
  if (i >= width) return KEEL_OK;
  const struct keel_credit *credit = credit_at(c, c->position + i);
  if (RARELY(!fits(c, credit, &size))) return refuse_oversize(c, credit, size);
  *request = new_message(c, KEEL_SEND, data, size, tag, region);

  // Deregistration may be looking through filling at this moment.
  STORE(c->filling[i], *request);
  c->filling_width = width;
  filled |= 1u << i;
  if (filled + 1 != 1u << width) {
    STORE(c->filled, filled);
    return KEEL_OK;
  }
  for (uint32_t other = 0; other < width; other++)
    if (c->filling[other]->size > size) size = c->filling[other]->size;
  int result = post_group(c, c->filling, width, size);
  STORE(c->filled, 0);
  return result;
}

// For a receive of one buffer, or on TCP.
APART int send_alone(struct keel_net *c, void *data, size_t size, int tag, struct keel_region *region, struct keel_message **request) {
  if (!c->head.software) {
    const struct keel_credit *credit = credit_at(c, c->position);
    if (!arrived(c, c->position) || credit->width != 1 || credit->tag != tag) return KEEL_OK;
    if (RARELY(!fits(c, credit, &size))) return refuse_oversize(c, credit, size);
  }
  *request = new_message(c, KEEL_SEND, data, size, tag, region);
  return post_group(c, request, 1, size);
}

// Step 1.

int keel_isend(struct keel_net *c, void *data, size_t size, int tag, struct keel_region *region, struct keel_message **request) {
  *request = NULL;
  int result;
  if (!admit(c, KEEL_SEND, &result)) return result;
  if (RARELY(size > c->max_size)) return keel_reject(&c->head, KEEL_TOO_LARGE, size, c->max_size, 0);
  result = check_region(c, region, (uintptr_t)data, size);
  if (RARELY(result)) return result;
  // Without a credit the batch cannot grow, and the receiver may be waiting for it.
  if (!c->head.software && !has_begun_to_arrive(c, c->position)) return c->posted == LOAD(c->submitted) ? KEEL_OK : keel_net_try_submit(c);
  // A caller that is told to retry need not test meanwhile.
  if (RARELY(!has_room(c, 1))) return keel_net_try_progress(c);
  // The credit may still be torn, so this width only picks who will check it.
  bool alone = c->head.software || (!c->filled && LOAD(credit_at(c, c->position)->width) == 1);
  return alone ? send_alone(c, data, size, tag, region, request) : fill_group(c, data, size, tag, region, request);
}

int keel_isend_truncating(struct keel_net *c, void *data, size_t size, int tag, struct keel_region *region,
                          struct keel_message **request) {
  c->truncates = true;
  return keel_isend(c, data, size, tag, region, request);
}

// Step 5.

// A stripe is a multiple of this, which keeps each line of LL128, whose flag vouches for it, in one write.
enum { STRIPE_UNIT = 128 };

INLINE void write_piece(const struct keel_net_lane *lane, struct keel_wr *w, enum ibv_wr_opcode opcode, uint64_t id,
                        const struct keel_message *m, const struct keel_credit *to, uint32_t offset, uint32_t size) {
  set_wr(w, opcode, id, m->addr + offset, m->region->lkeys[lane->pair], size);
  set_remote(w, to->addr + offset, to->rkeys[lane->pair]);
  w->wr.imm_data = m->size;
  if (size <= lane->max_inline && !m->region->opaque) w->wr.send_flags = IBV_SEND_INLINE;
}

// Whether the write of a group's data may also complete it. A plain write may be routed packet by
// packet, and one with an immediate may not.
static inline bool ends_with_data(const struct keel_net_lane *lane, const struct keel_recv_group *g) {
  return g->width == 1 && g->first->size <= lane->adaptive_above;
}

// Ends a lane's share with a write of its own. An immediate holds one size, so for a group of several
// buffers the first stripe's write carries them all.
static void write_completion(struct keel_net *c, const struct keel_net_lane *lane, struct keel_wr *w, uint64_t id,
                             const struct keel_recv_group *g, uint32_t stripe) {
  uint32_t at = g->position % KEEL_CREDITS;
  uint32_t count = 0;
  if (stripe == 0 && g->width > 1)
    for (const struct keel_message *m = g->first; m; m = next_of(m)) c->rings->sizes[at + count++] = m->size;
  uint32_t size = count * sizeof *c->rings->sizes;
  set_wr(w, IBV_WR_RDMA_WRITE_WITH_IMM, id, (uintptr_t)&c->rings->sizes[at], lane->lkey, size);
  set_remote(w, lane->peer_rings + offsetof(struct keel_rings, sizes) + at * sizeof *c->rings->sizes, lane->rkey);
  w->wr.imm_data = g->first->size;
  if (size > 0 && size <= lane->max_inline) w->wr.send_flags = IBV_SEND_INLINE;
}

// The bytes of a message that one stripe carries.
struct share {
  uint32_t offset, size;
};

static inline uint32_t stripe_of(const struct keel_net *c, const struct keel_recv_group *g, uint32_t lane) {
  return lane >= g->first_lane ? lane - g->first_lane : lane + c->nlanes - g->first_lane;
}

// Where a stripe begins if the shares are uneven. The pairs of NICs take the stripes in turn, in one round or more.
static inline uint32_t start_of(const struct keel_net *c, const struct keel_recv_group *g, uint32_t size, uint32_t stripe) {
  if (stripe == g->stripes) return size;
  uint32_t pairs = c->head.ncqs;
  uint32_t rounds = (g->stripes + pairs - 1) / pairs;
  uint64_t fraction = (stripe / pairs * KEEL_WHOLE + c->share_starts[stripe % pairs]) / rounds;
  uint32_t start = ((uint32_t)(size * fraction / KEEL_WHOLE) + STRIPE_UNIT / 2) & -STRIPE_UNIT;
  return start < size ? start : size;
}

APART struct share uneven_share_of(const struct keel_net *c, const struct keel_recv_group *g, uint32_t size, uint32_t stripe) {
  uint32_t start = start_of(c, g, size, stripe);
  return (struct share){start, start_of(c, g, size, stripe + 1) - start};
}

static inline struct share share_of(const struct keel_net *c, const struct keel_recv_group *g, const struct keel_message *m, uint32_t stripe) {
  if (RARELY(c->uneven)) return uneven_share_of(c, g, m->size, stripe);
  uint32_t size = g->stripes == 1 ? m->size : ((m->size + g->stripes - 1) / g->stripes + STRIPE_UNIT - 1) & -STRIPE_UNIT;
  uint32_t offset = stripe * size;
  if (offset >= m->size) return (struct share){0};
  return (struct share){offset, size < m->size - offset ? size : m->size - offset};
}

// How many whole pieces of a share go ahead of its last, which is never empty.
static inline uint32_t leading_pieces(const struct keel_net *c, struct share s) {
  return RARELY(s.size > c->max_piece) ? (s.size - 1) / c->max_piece : 0;
}

// Builds what is left of a lane's share of any group from w on, and returns the request behind the last.
APART struct keel_wr *write_share(struct keel_net *c, uint32_t index, struct keel_wr *w, uint64_t id, const struct keel_recv_group *g) {
  const struct keel_net_lane *lane = &c->lanes[index];
  uint32_t stripe = stripe_of(c, g, index);
  enum ibv_wr_opcode opcode = IBV_WR_RDMA_WRITE;
  uint32_t position = g->position;
  for (const struct keel_message *m = g->first; m; m = next_of(m), position++) {
    struct share s = share_of(c, g, m, stripe);
    if (!s.size) continue;
    uint32_t sent = leading_pieces(c, s) * c->max_piece;
    if (ends_with_data(lane, g)) opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
    write_piece(lane, w++, opcode, id, m, credit_at(c, position), s.offset + sent, s.size - sent);
  }
  if (opcode != IBV_WR_RDMA_WRITE_WITH_IMM) write_completion(c, lane, w++, id, g, stripe);
  return w;
}

INLINE bool post_signalled(struct keel_net *c, const struct keel_net_lane *lane, struct keel_wr *first, struct keel_wr *end) {
  end[-1].wr.send_flags |= IBV_SEND_SIGNALED;
  return post_chain(&c->head, lane->qp, first, end - 1);
}

// Posts one lane's share of the groups from seq up to end.
INLINE void post_lane(struct keel_net *c, uint32_t index, uint32_t seq, uint32_t end) {
  enum { CHAIN = 64, LONGEST_SHARE = KEEL_BUFFERS + 1 };
  struct keel_wr chain[CHAIN];
  struct keel_wr *w = chain;
  const struct keel_net_lane *lane = &c->lanes[index];
  for (; seq != end; seq++) {
    const struct keel_recv_group *g = group_at(c, seq);
    if (!(g->lanes >> index & 1)) continue;
    if (RARELY(w > &chain[CHAIN - LONGEST_SHARE])) {
      if (!post_signalled(c, lane, chain, w)) return;
      w = chain;
    }
    // Its completion ends the lane's part in all groups up to this one.
    uint64_t id = (uint64_t)seq << 32 | index << KEEL_ID_BITS | KEEL_ID_SEND;
    if (g->stripes == 1 && g->first->size > 0 && ends_with_data(lane, g)) {
      write_piece(lane, w++, IBV_WR_RDMA_WRITE_WITH_IMM, id, g->first, credit_at(c, g->position), 0, g->first->size);
    } else {
      w = write_share(c, index, w, id, g);
    }
  }
  post_signalled(c, lane, chain, w);
}

// Gives a group the lanes that its credit names, and reports whether there are such.
INLINE bool assign_lanes(struct keel_net *c, struct keel_recv_group *g) {
  const struct keel_credit *credit = credit_at(c, g->position);
  uint32_t index = g->first_lane = LOAD(credit->first_lane);
  uint32_t stripes = g->stripes = LOAD(credit->stripes);
  if (RARELY(index >= c->nlanes || stripes - 1 >= c->nlanes)) {
    keel_reject(&c->head, KEEL_BAD_STRIPES, stripes, index, c->nlanes);
    return false;
  }
  g->lanes = 1ull << index;
  while (--stripes) {
    index = index + 1 == c->nlanes ? 0 : index + 1;
    g->lanes |= 1ull << index;
  }
  return true;
}

// Posts the next leading piece of each of a group's shares, and reports whether none was left. A send queue has
// room for one write of each buffer, so the pieces before must have completed. Later groups wait meanwhile.
APART bool post_leading_pieces(struct keel_net *c, const struct keel_recv_group *g) {
  uint32_t *outstanding = &c->counters[KEEL_PIECES];
  if (*outstanding) return false;
  for (uint64_t lanes = g->lanes; lanes; lanes &= lanes - 1) {
    uint32_t index = (uint32_t)__builtin_ctzll(lanes);
    const struct keel_net_lane *lane = &c->lanes[index];
    struct keel_wr chain[KEEL_BUFFERS];
    struct keel_wr *w = chain;
    uint32_t position = g->position;
    for (const struct keel_message *m = g->first; m; m = next_of(m), position++) {
      struct share s = share_of(c, g, m, stripe_of(c, g, index));
      if (c->pieces_sent >= leading_pieces(c, s)) continue;
      uint32_t offset = s.offset + c->pieces_sent * c->max_piece;
      write_piece(lane, w++, IBV_WR_RDMA_WRITE, (uintptr_t)outstanding, m, credit_at(c, position), offset, c->max_piece);
    }
    if (w == chain) continue;
    STORE(*outstanding, *outstanding + 1);
    if (!post_signalled(c, lane, chain, w)) return false;
  }
  c->pieces_sent = *outstanding ? c->pieces_sent + 1 : 0;
  return !*outstanding;
}

// Reports whether a large group may be submitted now.
APART bool admit_large(struct keel_net *c, const struct keel_recv_group *g, bool is_first) {
  // Pieces must not overtake the groups before them, so those leave first, and the next call goes on.
  if (g->largest > c->max_piece) return is_first && post_leading_pieces(c, g);
  keel_meter_start(c, g);
  return true;
}

void keel_post_sends(struct keel_net *c) {
  uint32_t first = c->submitted;
  uint32_t end = first;
  uint64_t used = 0;
  for (uint32_t posted = LOAD(c->posted); end != posted && assign_lanes(c, group_at(c, end)); end++) {
    const struct keel_recv_group *g = group_at(c, end);
    if (RARELY(g->largest > c->large) && !admit_large(c, g, end == first)) break;
    used |= g->lanes;
  }
  STORE(c->submitted, end);
  for (; used; used &= used - 1) post_lane(c, (uint32_t)__builtin_ctzll(used), first, end);
}
