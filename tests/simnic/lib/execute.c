// What a work request does to memory and to completion queues.
#include "nic.h"

uint32_t length_of(const struct ibv_send_wr *wr) { return wr->num_sge ? wr->sg_list->length : 0; }

bool is_atomic(const struct ibv_send_wr *wr) {
  return wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || wr->opcode == IBV_WR_ATOMIC_CMP_AND_SWP;
}

bool fetches(const struct ibv_send_wr *wr) { return wr->opcode == IBV_WR_RDMA_READ || is_atomic(wr); }

// Only wr_id, status, vendor_err and qp_num mean anything in a failed completion.
__attribute__((cold)) static struct ibv_wc failed(const struct qp *qp, uint64_t id, enum ibv_wc_status status) {
  struct ibv_wc wc;
  memset(&wc, 0xa5, sizeof wc);
  wc.wr_id = id;
  wc.status = status;
  wc.vendor_err = 0x80 + status;
  wc.qp_num = qp->ibv.qp_num;
  return wc;
}

void finish_send(struct shard *shard, struct qp *qp, const struct ibv_send_wr *wr, uint32_t upto, enum ibv_wc_status status) {
  static const enum ibv_wc_opcode opcodes[] = {
      [IBV_WR_RDMA_WRITE] = IBV_WC_RDMA_WRITE, [IBV_WR_RDMA_WRITE_WITH_IMM] = IBV_WC_RDMA_WRITE,
      [IBV_WR_SEND] = IBV_WC_SEND,             [IBV_WR_SEND_WITH_IMM] = IBV_WC_SEND,
      [IBV_WR_RDMA_READ] = IBV_WC_RDMA_READ,   [IBV_WR_ATOMIC_CMP_AND_SWP] = IBV_WC_COMP_SWAP,
      [IBV_WR_ATOMIC_FETCH_AND_ADD] = IBV_WC_FETCH_ADD};
  if (qp->fatal) return;
  if (status == IBV_WC_SUCCESS && !(wr->send_flags & IBV_SEND_SIGNALED) && !qp->signal_all) return;
  struct cqe *cqe = begin_completion(shard, qp->ibv.send_cq);
  *cqe = (struct cqe){
      {.wr_id = wr->wr_id, .opcode = opcodes[wr->opcode], .byte_len = fetches(wr) ? length_of(wr) : 0, .qp_num = qp->ibv.qp_num},
      &qp->sends_retired, upto};
  if (status != IBV_WC_SUCCESS) cqe->wc = failed(qp, wr->wr_id, status);
  end_completion(qp->ibv.send_cq);
}

void fail_receive(struct shard *shard, struct qp *qp, enum ibv_wc_status status) {
  uint64_t id = qp->receive_ring[qp->receives_used++ & qp->receive_mask].id;
  if (qp->fatal) return;
  *begin_completion(shard, qp->ibv.recv_cq) = (struct cqe){failed(qp, id, status), &qp->receives_retired, qp->receives_used};
  end_completion(qp->ibv.recv_cq);
}

struct span local_span(const struct qp *qp, const struct ibv_send_wr *wr) {
  static char nothing;
  if (!length_of(wr)) return (struct span){.bytes = &nothing};
  const struct ibv_sge *sge = wr->sg_list;
  if (wr->send_flags & IBV_SEND_INLINE) return (struct span){.bytes = (char *)sge->addr};
  return translate(qp->ibv.pd, sge->lkey, false, sge->addr, sge->length, fetches(wr) ? IBV_ACCESS_LOCAL_WRITE : 0);
}

// Lands a transfer, or what is left of it if it has been torn.
static void land_rest(struct span target, const char *from, size_t size, uint64_t tear) {
  if (tear)
    land_part(target, from, size, tear, LATE_PART);
  else
    land(target.bytes, from, size);
}

bool land_early(const struct qp *qp, const struct qp *peer, const struct ibv_send_wr *wr, uint64_t tear) {
  uint32_t size = length_of(wr);
  bool write = wr->opcode == IBV_WR_RDMA_WRITE || wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  // A write that is going to be refused, or to wait for a receive, has no effect yet.
  if (!write || size <= sizeof(uint64_t) || size > qp_port(qp)->is.max_message || qp->attr.path_mtu != peer->attr.path_mtu) return false;
  if (!(peer->attr.qp_access_flags & IBV_ACCESS_REMOTE_WRITE)) return false;
  if (wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM && peer->receives_used == peer->receives) return false;
  struct span local = local_span(qp, wr);
  struct span remote = translate(peer->ibv.pd, wr->wr.rdma.rkey, true, wr->wr.rdma.remote_addr, size, IBV_ACCESS_REMOTE_WRITE);
  if (!local.bytes || !remote.bytes) return false;
  land_part(remote, local.bytes, size, tear, EARLY_PART);
  return true;
}

// Delivers a request that uses up a receive. A write brings its target; a send finds it here.
static struct outcome consume(struct shard *shard, struct qp *peer, const struct ibv_send_wr *wr, struct span target, const char *from,
                              uint64_t tear) {
  if (peer->receives_used == peer->receives) {
    peer->starved = true;
    return (struct outcome){IBV_WC_RNR_RETRY_EXC_ERR, NULL};
  }
  const struct receive *receive = &peer->receive_ring[peer->receives_used & peer->receive_mask];
  uint32_t size = length_of(wr);
  bool write = wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  if (!write && size) {
    if (size > receive->sge.length) return (struct outcome){IBV_WC_REM_INV_REQ_ERR, "bounds"};
    target = translate(peer->ibv.pd, receive->sge.lkey, false, receive->sge.addr, size, IBV_ACCESS_LOCAL_WRITE);
    if (!target.bytes) return (struct outcome){IBV_WC_REM_OP_ERR, target.rule};
  }
  land_rest(target, from, size, tear);
  struct cqe *cqe = begin_completion(shard, peer->ibv.recv_cq);
  *cqe = (struct cqe){
      {.wr_id = receive->id, .opcode = write ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV, .byte_len = size, .imm_data = wr->imm_data,
       .qp_num = peer->ibv.qp_num, .wc_flags = wr->opcode == IBV_WR_SEND ? 0 : IBV_WC_WITH_IMM},
      &peer->receives_retired, ++peer->receives_used};
  end_completion(peer->ibv.recv_cq);
  return (struct outcome){0};
}

static struct outcome apply_atomic(const struct qp *peer, const struct ibv_send_wr *wr, struct span local) {
  uint64_t addr = wr->wr.atomic.remote_addr, old = wr->wr.atomic.compare_add;
  if (!peer->device->is.atomics) return (struct outcome){IBV_WC_REM_INV_REQ_ERR, "opcode"};
  if (addr % sizeof old) return (struct outcome){IBV_WC_REM_INV_REQ_ERR, "alignment"};
  struct span remote = translate(peer->ibv.pd, wr->wr.atomic.rkey, true, addr, sizeof old, IBV_ACCESS_REMOTE_ATOMIC);
  if (!remote.bytes) return (struct outcome){IBV_WC_REM_ACCESS_ERR, remote.rule};
  if (wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
    old = __atomic_fetch_add((uint64_t *)remote.bytes, old, __ATOMIC_SEQ_CST);
  else
    __atomic_compare_exchange_n((uint64_t *)remote.bytes, &old, wr->wr.atomic.swap, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
  memcpy(local.bytes, &old, sizeof old);
  return (struct outcome){0};
}

static struct outcome transfer(struct shard *shard, struct qp *peer, const struct ibv_send_wr *wr, struct span local, uint64_t tear) {
  bool send = wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_SEND_WITH_IMM;
  uint32_t size = length_of(wr);
  struct span remote = {0};
  if (!send) {
    unsigned right = is_atomic(wr) ? IBV_ACCESS_REMOTE_ATOMIC : fetches(wr) ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
    if (!(peer->attr.qp_access_flags & right)) return (struct outcome){IBV_WC_REM_INV_REQ_ERR, "access"};
    if (is_atomic(wr)) return apply_atomic(peer, wr, local);
    // An empty transfer has no key to check.
    if (size) remote = translate(peer->ibv.pd, wr->wr.rdma.rkey, true, wr->wr.rdma.remote_addr, size, right);
    if (size && !remote.bytes) return (struct outcome){IBV_WC_REM_ACCESS_ERR, remote.rule};
  }
  struct outcome outcome = {0};
  if (wr->opcode == IBV_WR_RDMA_READ) {
    land(local.bytes, remote.bytes, size);
  } else if (wr->opcode == IBV_WR_RDMA_WRITE) {
    land_rest(remote, local.bytes, size, tear);
  } else {
    spin_lock(&peer->receive_lock);
    outcome = consume(shard, peer, wr, remote, local.bytes, tear);
    spin_unlock(&peer->receive_lock);
  }
  return outcome;
}

struct outcome execute(struct shard *shard, struct qp *qp, struct qp *peer, const struct ibv_send_wr *wr) {
  const struct ibv_qp_attr *ours = &qp->attr, *theirs = &peer->attr;
  uint32_t size = length_of(wr);
  if (size > qp->device->ports[ours->port_num - 1].is.max_message || (is_atomic(wr) && size != sizeof(uint64_t)))
    return (struct outcome){IBV_WC_LOC_LEN_ERR, "message-size"};
  struct span local = local_span(qp, wr);
  // A bad local buffer was reported when it was posted.
  if (!local.bytes) return (struct outcome){IBV_WC_LOC_PROT_ERR, NULL};
  if (ours->path_mtu != theirs->path_mtu && size > 128u << (ours->path_mtu < theirs->path_mtu ? ours : theirs)->path_mtu)
    return (struct outcome){IBV_WC_REM_INV_REQ_ERR, "mtu"};
  // Hardware fails only once too many are really in flight; here being allowed to is enough.
  if (fetches(wr) && (!ours->max_rd_atomic || ours->max_rd_atomic > theirs->max_dest_rd_atomic))
    return (struct outcome){IBV_WC_REM_INV_REQ_ERR, "reads"};
  struct outcome outcome = transfer(shard, peer, wr, local, qp->first ? qp->first->tear : 0);
  if (outcome.status == IBV_WC_SUCCESS) {
    shard->totals.bytes += size;
    qp->total_bytes += size;
  }
  return outcome;
}
