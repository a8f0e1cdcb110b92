// The states of a queue pair, and the attributes that each step takes.
#include "nic.h"

static const struct step {
  enum ibv_qp_state from, to;
  int required, optional;
} steps[] = {
    {IBV_QPS_RESET, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, 0},
    {IBV_QPS_INIT, IBV_QPS_INIT, 0, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
    {IBV_QPS_INIT, IBV_QPS_RTR,
     IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
     IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX},
    {IBV_QPS_RTR, IBV_QPS_RTS, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
     IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER},
    {IBV_QPS_RTS, IBV_QPS_RTS, 0, IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER},
};

static bool step_allowed(enum ibv_qp_state from, enum ibv_qp_state to, int mask) {
  if (to == IBV_QPS_RESET || to == IBV_QPS_ERR) return mask == 0;
  for (const struct step *s = steps; s < steps + sizeof steps / sizeof *steps; s++)
    if (s->from == from && s->to == to) return (mask & ~s->optional) == s->required;
  return false;
}

static void merge(struct ibv_qp_attr *to, const struct ibv_qp_attr *from, int mask) {
#define TAKE(bit, field) \
  if (mask & IBV_QP_##bit) to->field = from->field
  TAKE(STATE, qp_state);
  TAKE(ACCESS_FLAGS, qp_access_flags);
  TAKE(PKEY_INDEX, pkey_index);
  TAKE(PORT, port_num);
  TAKE(AV, ah_attr);
  TAKE(PATH_MTU, path_mtu);
  TAKE(DEST_QPN, dest_qp_num);
  TAKE(RQ_PSN, rq_psn);
  TAKE(SQ_PSN, sq_psn);
  TAKE(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic);
  TAKE(MAX_QP_RD_ATOMIC, max_rd_atomic);
  TAKE(MIN_RNR_TIMER, min_rnr_timer);
  TAKE(TIMEOUT, timeout);
  TAKE(RETRY_CNT, retry_cnt);
  TAKE(RNR_RETRY, rnr_retry);
#undef TAKE
}

static void keep_low_bits(struct ibv_qp_attr *a) {
  a->timeout &= 31;
  a->retry_cnt &= 7;
  a->ah_attr.sl &= 15;
}

// Returns the name of an attribute that is out of range, or NULL.
static const char *misfit(const struct qp *qp, const struct ibv_qp_attr *a, int mask) {
  const struct port *port = port_of(qp->device, a->port_num);
  if (!port) return "port_num";
  if (a->timeout > 31 || a->min_rnr_timer > 31) return "timeout or min_rnr_timer";
  if (a->retry_cnt > 7 || a->rnr_retry > 7) return "retry_cnt or rnr_retry";
  if (a->max_rd_atomic > qp->device->is.max_reads || a->max_dest_rd_atomic > qp->device->is.max_reads) return "max_rd_atomic";
  if (!(mask & IBV_QP_AV)) return NULL;
  const struct ibv_ah_attr *ah = &a->ah_attr;
  if (a->dest_qp_num > PSN_MASK) return "dest_qp_num";
  if (a->path_mtu < IBV_MTU_256 || a->path_mtu > IBV_MTU_4096 || 128u << a->path_mtu > port->is.mtu) return "path_mtu";
  if (ah->port_num != a->port_num || ah->sl > 15) return "ah_attr.port_num or sl";
  if (!ah->is_global && (port->is.needs_grh || !port->is.infiniband)) return "ah_attr.is_global";
  return port->is.infiniband && !ah->dlid ? "ah_attr.dlid" : NULL;
}

// A setting or a change of address can put these two wrong, so they are not violations.
static int look_up(struct qp *qp, const struct ibv_qp_attr *a, int mask) {
  if (a->pkey_index > 1) return EINVAL;
  if (!(mask & IBV_QP_AV) || !a->ah_attr.is_global) return 0;
  if (a->ah_attr.grh.sgid_index < qp_port(qp)->is.foreign_gids) return ENODEV;
  const struct simnic_gid *source = gid_at(qp_port(qp), a->ah_attr.grh.sgid_index);
  if (source) qp->source = *source;
  return source ? 0 : ENODATA;
}

void halt(struct shard *shard, struct qp *qp) {
  qp->attr.qp_state = IBV_QPS_ERR;
  for (struct work *work; (work = qp->first); free(work)) {
    qp->first = work->next;
    finish_send(shard, qp, &work->wr, work->upto, IBV_WC_WR_FLUSH_ERR);
  }
  while (qp->receives_used != qp->receives) fail_receive(shard, qp, IBV_WC_WR_FLUSH_ERR);
}

// Sets *unresolved to how long the caller is to wait for an address that does not answer.
static int modify(struct ibv_qp *ibv, struct ibv_qp_attr *attr, int mask, uint64_t *unresolved) {
  EXCLUSIVE;
  struct qp *qp = QP(ibv);
  int error = alive(&qp->object, "ibv_modify_qp") ? call_fault(shard, "ibv_modify_qp") : EINVAL;
  if (error) return error;
  struct ibv_qp_attr next = qp->attr;
  merge(&next, attr, mask);
  if (qp->device->is.truncates) keep_low_bits(&next);
  enum ibv_qp_state from = qp->attr.qp_state, to = next.qp_state;
  if (qp->device->dead && to != IBV_QPS_ERR) return EIO;
  if (!step_allowed(from, to, mask & ~IBV_QP_STATE)) {
    // The NIC may have stopped the queue pair behind the user's back.
    if (from == ibv->state) violation("state", "QP %u cannot go from state %d to %d with mask %#x", ibv->qp_num, from, to, mask);
    return EINVAL;
  }
  if (to == IBV_QPS_ERR) {
    if (qp->device->is.flushes_unpolled) {
      flush_completions(ibv->send_cq, ibv->qp_num);
      flush_completions(ibv->recv_cq, ibv->qp_num);
    }
    halt(shard, qp);
  } else if (to == IBV_QPS_RESET) {
    discard_work(qp);
    qp->attr = (struct ibv_qp_attr){.cap = qp->attr.cap};
  } else {
    const char *name = misfit(qp, &next, mask);
    if (name) violation("attribute", "QP %u on %s was given a bad %s", ibv->qp_num, qp->device->is.name, name);
    if ((error = name ? EINVAL : look_up(qp, &next, mask))) return error;
    if (mask & IBV_QP_AV && qp->device->fabric->is.resolve_ns && !resolves(qp, &next.ah_attr)) {
      *unresolved = qp->device->fabric->is.resolve_ns;
      return ETIMEDOUT;
    }
    qp->attr = next;
  }
  ibv->state = to;
  run_engine(shard, NULL);
  return 0;
}

int ibv_modify_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attr, int mask) {
  take_time(__func__);
  uint64_t unresolved = 0;
  int error = modify(ibv, attr, mask, &unresolved);
  if (unresolved) sleep_in_kernel(unresolved);
  return error;
}
