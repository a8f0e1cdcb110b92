// Whether what a queue pair sends reaches its peer, and the answer comes back.
#include "nic.h"

static bool link_local(const struct simnic_gid *gid) { return gid->raw[0] == 0xfe && (gid->raw[1] & 0xc0) == 0x80; }

// Reports whether packets that qp sends are delivered to the port of peer.
static bool addresses(const struct qp *qp, const struct qp *peer) {
  const struct port *from = qp_port(qp), *to = qp_port(peer);
  const struct ibv_ah_attr *ah = &qp->attr.ah_attr;
  if (ah->is_global && memcmp(&qp->source, &from->is.gids[ah->grh.sgid_index], sizeof qp->source)) return false;
  if (from->is.infiniband && !ah->is_global) return ah->dlid == to->is.lid;
  if (from->is.routed && from != to && (qp->source.version != 2 || link_local(&qp->source))) return false;
  for (const struct simnic_gid *gid = to->is.gids; gid < to->is.gids + SIMNIC_GIDS; gid++) {
    if (memcmp(gid->raw, ah->grh.dgid.raw, sizeof gid->raw)) continue;
    // Between InfiniBand subnets the LID is the FLID that the GID carries.
    if (from->is.infiniband) return ah->dlid == to->is.lid || ah->dlid == (gid->raw[4] << 8 | gid->raw[5]);
    if (gid->version == qp->source.version) return true;
  }
  return false;
}

static bool port_carries(const struct device *device, const struct port *port) { return !device->dead && !port->is.down && !port->blackhole; }

static bool carries(const struct qp *qp) { return !qp->blackhole && port_carries(qp->device, qp_port(qp)); }

static bool has_address(const struct port *port, const union ibv_gid *address) {
  for (const struct simnic_gid *gid = port->is.gids; gid < port->is.gids + SIMNIC_GIDS; gid++)
    if (memcmp(gid->raw, address->raw, sizeof gid->raw) == 0) return true;
  return false;
}

static bool on_one_subnet(const uint8_t *a, const uint8_t *b) {
  static const uint8_t ipv4[12] = {[10] = 0xff, 0xff};
  return memcmp(a, b, memcmp(a, ipv4, sizeof ipv4) ? 8 : 15) == 0;
}

bool resolves(const struct qp *qp, const struct ibv_ah_attr *ah) {
  const struct port *from = qp_port(qp);
  if (from->is.infiniband || has_address(from, &ah->grh.dgid)) return true;
  if (!port_carries(qp->device, from)) return false;
  if (from->is.no_router && !on_one_subnet(from->is.gids[ah->grh.sgid_index].raw, ah->grh.dgid.raw)) return false;
  const struct fabric *fabric = qp->device->fabric;
  for (const struct device *device = fabric->devices; device < fabric->devices + fabric->is.devices; device++)
    for (const struct port *to = device->ports; to < device->ports + device->is.ports; to++)
      if (to->is.network == from->is.network && port_carries(device, to) && has_address(to, &ah->grh.dgid)) return true;
  return false;
}

enum path find_path(struct qp *qp, struct qp **found) {
  struct qp *peer = qp_numbered(qp->attr.dest_qp_num);
  if (peer && (peer->device->fabric != qp->device->fabric || !qp_port(peer))) peer = NULL;
  *found = peer;
  const struct port *from = qp_port(qp), *to = peer ? qp_port(peer) : NULL;
  if (qp->held || from->held || (to && to->held)) return PATH_HELD;
  if (!peer || !carries(qp) || !carries(peer) || peer->attr.qp_state == IBV_QPS_ERR) return PATH_DEAD;
  if (from->is.network != to->is.network || from->is.infiniband != to->is.infiniband || !addresses(qp, peer)) return PATH_DEAD;
  if (peer->attr.qp_state == IBV_QPS_INIT) return PATH_EARLY;
  if (peer->attr.dest_qp_num != qp->ibv.qp_num || !addresses(peer, qp) || qp->attr.pkey_index != peer->attr.pkey_index) return PATH_DEAD;
  if ((qp->attr.sq_psn ^ peer->attr.rq_psn) & PSN_MASK) {
    if (!qp->accused)
      violation("psn", "QP %u starts at PSN %u, but QP %u expects %u", qp->ibv.qp_num, qp->attr.sq_psn, peer->ibv.qp_num, peer->attr.rq_psn);
    qp->accused = true;
    return PATH_DEAD;
  }
  return PATH_OPEN;
}
