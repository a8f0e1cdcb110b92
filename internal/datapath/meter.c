// The one place where the data path reads a clock. A sender on several pairs of NICs adds up, for each pair,
// the time in which it had a share of some large send outstanding. A pair's share over that time is its
// rate, from which Go sets the shares anew.
//
// The clock is read for each send that is timed, and once for each poll in which a pair has become idle.
// So pairs that finish within one poll have the same time, in whichever order their CQs are polled.
#include <time.h>

#include "net.h"

// Charges the time since the last reading to the pairs that were busy, and notes the lanes that are busy now.
static void read_meter(struct keel_net *c, uint64_t busy) {
  struct keel_meter *meter = &c->meter;
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  uint64_t now_ns = (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
  uint32_t pairs = 0;
  for (uint64_t lanes = meter->lanes; lanes; lanes &= lanes - 1) pairs |= 1u << c->lanes[__builtin_ctzll(lanes)].pair;
  for (; pairs; pairs &= pairs - 1) {
    uint64_t *busy_ns = &meter->busy_ns[__builtin_ctz(pairs)];
    STORE(*busy_ns, *busy_ns + now_ns - meter->read_ns);
  }
  meter->read_ns = now_ns;
  meter->lanes = busy;
}

// Takes in a large group that is about to be submitted.
void keel_meter_start(struct keel_net *c, const struct keel_recv_group *g) {
  struct keel_meter *meter = &c->meter;
  if (meter->groups - LOAD(meter->taken) < KEEL_TIMED_GROUPS) {
    STORE(meter->groups, meter->groups + 1);
    read_meter(c, meter->lanes | g->lanes);
  } else if (meter->lanes) {
    read_meter(c, 0);
  }
}

// Follows each poll while some lane is busy.
void keel_meter_update(struct keel_net *c) {
  uint64_t busy = 0;
  for (uint32_t seq = c->done; seq != c->submitted && busy != c->meter.lanes; seq++) {
    const struct keel_recv_group *g = group_at(c, seq);
    if (g->largest > c->large) busy |= g->lanes;
  }
  if (busy != c->meter.lanes) read_meter(c, busy);
}
