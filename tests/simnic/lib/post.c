// Posting. What can succeed at once is done here; all else is left to the engine.
#include "nic.h"

static int check_send(const struct qp *qp, const struct ibv_send_wr *wr) {
  const struct ibv_qp_cap *cap = &qp->attr.cap;
  uint32_t number = qp->ibv.qp_num;
  if (qp->attr.qp_state != IBV_QPS_RTS && qp->attr.qp_state != IBV_QPS_ERR) {
    violation("state", "QP %u was given a send in state %d", number, qp->attr.qp_state);
    return EINVAL;
  }
  if (qp->sends - PEEK(qp->sends_retired) >= cap->max_send_wr) {
    violation("sq-overflow", "QP %u has %u requests with no later completion polled", number, cap->max_send_wr);
    return ENOMEM;
  }
  if ((unsigned)wr->opcode > IBV_WR_ATOMIC_FETCH_AND_ADD || (is_atomic(wr) && !qp->device->is.atomics) ||
      (unsigned)wr->num_sge > cap->max_send_sge) {
    violation("opcode", "QP %u cannot do opcode %d with %d buffers", number, wr->opcode, wr->num_sge);
    return EINVAL;
  }
  if (!(wr->send_flags & IBV_SEND_INLINE)) return 0;
  if (fetches(wr) || length_of(wr) > cap->max_inline_data) {
    violation("inline", "QP %u cannot inline %u bytes with opcode %d; its limit is %u", number, length_of(wr), wr->opcode, cap->max_inline_data);
    return EINVAL;
  }
  if (length_of(wr) && gpu_at(wr->sg_list->addr)) {
    violation("gpu", "QP %u was to inline GPU memory at %#lx, which the CPU cannot read", number, wr->sg_list->addr);
    return EFAULT;
  }
  return 0;
}

__attribute__((noinline)) static int enqueue(struct qp *qp, const struct ibv_send_wr *wr) {
  struct span local = local_span(qp, wr);
  if (!local.bytes && qp->attr.qp_state != IBV_QPS_ERR)
    violation(local.rule ? local.rule : "stale", "QP %u was given %u bytes at %#lx, which lkey %#x does not allow", qp->ibv.qp_num,
              length_of(wr), wr->sg_list->addr, wr->sg_list->lkey);
  size_t inlined = wr->send_flags & IBV_SEND_INLINE ? length_of(wr) : 0;
  struct work *work = malloc(sizeof *work + inlined);
  if (!work) return ENOMEM;
  uint64_t now = now_ns();
  *work = (struct work){.wr = *wr, .upto = qp->sends + 1, .posted = now, .due = mode_seed ? now + draw_delay(qp) : 0};
  work->wr.sg_list = &work->sge;
  if (wr->num_sge) work->sge = *wr->sg_list;
  if (inlined) work->sge.addr = (uintptr_t)memcpy(work->inlined, local.bytes, inlined);
  *(qp->first ? &qp->last->next : &qp->first) = work;
  qp->last = work;
  return 0;
}

// Returns the peer, if a request may run inside the call that posts it.
static struct qp *direct_peer(struct qp *qp) {
  if (qp->routed_at != world_epoch) {
    qp->routed_at = world_epoch;
    bool open = !mode_seed && !wr_faults_armed() && qp->attr.qp_state == IBV_QPS_RTS && find_path(qp, &qp->peer) == PATH_OPEN;
    if (!open || impaired(qp, qp->peer)) qp->peer = NULL;
  }
  return qp->first ? NULL : qp->peer;
}

static int send_one(struct shard *shard, struct qp *qp, const struct ibv_send_wr *wr) {
  int error = check_send(qp, wr);
  if (error) return error;
  struct qp *peer = direct_peer(qp);
  if (peer && execute(shard, qp, peer, wr).status == IBV_WC_SUCCESS)
    finish_send(shard, qp, wr, qp->sends + 1, IBV_WC_SUCCESS);
  else if ((error = enqueue(qp, wr)))
    return error;
  qp->sends++;
  qp->total_wrs++;
  shard->totals.send_wrs++;
  return 0;
}

__attribute__((noinline)) static void hand_over(struct qp *qp) {
  EXCLUSIVE;
  run_engine(shard, qp);
}

__attribute__((flatten)) int post_send(struct ibv_qp *ibv, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
  struct qp *qp = QP(ibv);
  struct shard *shard = lock_shared();
  shard->totals.send_posts++;
  int error = alive(&qp->object, "ibv_post_send") ? call_fault(shard, "ibv_post_send") : EINVAL;
  spin_lock(&qp->send_lock);
  while (wr && !error && !(error = send_one(shard, qp, wr))) wr = wr->next;
  // The engine knows of a busy queue pair already, and takes its requests in order.
  bool unknown = qp->first && (!qp->busy || qp->first->lost || qp->attr.qp_state == IBV_QPS_ERR);
  spin_unlock(&qp->send_lock);
  unlock_shared(shard);
  if (unknown) hand_over(qp);
  if (error) *bad = wr;
  return error;
}

static int receive_one(struct shard *shard, struct qp *qp, const struct ibv_recv_wr *wr) {
  const struct ibv_qp_cap *cap = &qp->attr.cap;
  if (qp->attr.qp_state == IBV_QPS_RESET) {
    violation("state", "QP %u was given a receive before INIT", qp->ibv.qp_num);
    return EINVAL;
  }
  if ((unsigned)wr->num_sge > cap->max_recv_sge) {
    violation("opcode", "QP %u cannot receive into %d buffers", qp->ibv.qp_num, wr->num_sge);
    return EINVAL;
  }
  if (qp->receives - PEEK(qp->receives_retired) >= cap->max_recv_wr) {
    violation("rq-overflow", "QP %u has %u receives whose completions have not been polled", qp->ibv.qp_num, cap->max_recv_wr);
    return ENOMEM;
  }
  qp->receive_ring[qp->receives++ & qp->receive_mask] = (struct receive){wr->wr_id, wr->num_sge ? *wr->sg_list : (struct ibv_sge){0}};
  shard->totals.recv_wrs++;
  if (qp->attr.qp_state == IBV_QPS_ERR) fail_receive(shard, qp, IBV_WC_WR_FLUSH_ERR);
  return 0;
}

__attribute__((flatten)) int post_recv(struct ibv_qp *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
  struct qp *qp = QP(ibv);
  struct shard *shard = lock_shared();
  shard->totals.recv_posts++;
  int error = alive(&qp->object, "ibv_post_recv") ? call_fault(shard, "ibv_post_recv") : EINVAL;
  spin_lock(&qp->receive_lock);
  while (wr && !error && !(error = receive_one(shard, qp, wr))) wr = wr->next;
  bool starved = qp->starved;
  qp->starved = false;
  spin_unlock(&qp->receive_lock);
  unlock_shared(shard);
  if (starved) hand_over(qp);
  if (error) *bad = wr;
  return error;
}
