// What an impaired link does to a request on a path that is otherwise open.
#include "nic.h"

// Queue pairs that share a port take turns of QUANTUM bytes. A port may make up for CATCH_UP
// nanoseconds in which the engine was not run, as a real one would have gone on sending.
enum { SECOND = 1000000000, QUANTUM = 64 << 10, CATCH_UP = 20000000 };

static bool impairs(const struct port *port) {
  const struct simnic_impairment *is = &port->impairment;
  return is->bytes_per_second || is->max_packet || is->losses_per_million || is->mute || is->deaf;
}

bool impaired(const struct qp *qp, const struct qp *peer) { return impairs(qp_port(qp)) || impairs(qp_port(peer)); }

static bool passes(const struct port *port, uint32_t packet) {
  return !port->impairment.max_packet || packet <= port->impairment.max_packet;
}

enum crossing cross(const struct qp *qp, const struct qp *peer, const struct ibv_send_wr *wr) {
  const struct port *from = qp_port(qp), *to = qp_port(peer);
  // A queue pair that is connected to its own port does not use the cable.
  if (from == to) return CROSSES;
  uint32_t packet = MIN(length_of(wr), 128u << qp->attr.path_mtu);
  if (from->impairment.mute || to->impairment.deaf || !passes(from, packet) || !passes(to, packet)) return REQUEST_LOST;
  return to->impairment.mute || from->impairment.deaf ? ANSWER_LOST : CROSSES;
}

bool loses_packet(const struct qp *qp, const struct qp *peer, uint64_t random) {
  return random % 1000000 < MAX(qp_port(qp)->impairment.losses_per_million, qp_port(peer)->impairment.losses_per_million);
}

// Books bytes on one direction of a port, and returns when they will have passed.
static uint64_t book(const struct port *port, uint64_t *free_at, uint64_t ready, uint64_t bytes) {
  uint64_t rate = port->impairment.bytes_per_second;
  if (!rate) return ready;
  *free_at = MAX(*free_at, ready) + bytes * SECOND / rate;
  return *free_at;
}

bool pace(const struct qp *qp, const struct qp *peer, struct work *work, uint64_t now) {
  struct port *from = qp_port(fetches(&work->wr) ? peer : qp), *to = qp_port(fetches(&work->wr) ? qp : peer);
  uint32_t bytes = MIN(length_of(&work->wr) - work->paced, (uint32_t)QUANTUM);
  if (!bytes || !(from->impairment.bytes_per_second || to->impairment.bytes_per_second)) return false;
  uint64_t ready = MAX(MAX(work->due, work->posted), now - CATCH_UP);
  uint64_t sent = book(from, &from->sending_until, ready, bytes), received = book(to, &to->receiving_until, ready, bytes);
  work->due = MAX(sent, received);
  work->paced += bytes;
  return true;
}
