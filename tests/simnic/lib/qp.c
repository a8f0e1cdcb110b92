// Making, destroying and describing queue pairs.
#include <sched.h>

#include "nic.h"

// A queue pair's number is a generation and a slot, in 24 bits.
enum { NUMBER_GENERATIONS = 1 << (24 - SLOT_BITS), ECE_VENDOR = 0x51 };

static struct table qps;

struct qp *qp_numbered(uint32_t number) {
  struct qp *qp = table_at(&qps, number);
  return qp && qp->object.live && qp->ibv.qp_num == number ? qp : NULL;
}

struct qp *next_qp(const struct qp *after) {
  for (uint32_t slot = after ? after->object.slot + 1 : 1; slot <= qps.used; slot++) {
    struct qp *qp = table_at(&qps, slot);
    if (qp->object.live && qp->device->fabric == current_fabric()) return qp;
  }
  return NULL;
}

struct port *qp_port(const struct qp *qp) { return port_of(qp->device, qp->attr.port_num); }

static int check_wishes(const struct pd *pd, const struct ibv_qp_init_attr *init) {
  const struct simnic_device *is = &pd->device->is;
  const struct ibv_qp_cap *cap = &init->cap;
  if (init->qp_type != IBV_QPT_RC || init->srq) return EOPNOTSUPP;
  if (!init->send_cq || !init->recv_cq || !alive(&CQ(init->send_cq)->object, "ibv_create_qp") ||
      !alive(&CQ(init->recv_cq)->object, "ibv_create_qp"))
    return EINVAL;
  if (init->send_cq->context != pd->ibv.context || init->recv_cq->context != pd->ibv.context) {
    violation("attribute", "a queue pair on %s was given another context's completion queue", is->name);
    return EINVAL;
  }
  if (cap->max_send_wr > (unsigned)is->max_wrs || cap->max_recv_wr > (unsigned)is->max_wrs || cap->max_send_sge > 1 ||
      cap->max_recv_sge > 1 || cap->max_inline_data > (unsigned)is->max_inline)
    return EINVAL;
  return pd->device->qps < is->max_qps ? 0 : ENOMEM;
}

static void count_qp(struct qp *qp, int change) {
  PD(qp->ibv.pd)->children += change;
  CQ(qp->ibv.send_cq)->children += change;
  CQ(qp->ibv.recv_cq)->children += change;
  qp->device->qps += change;
  qp->device->fabric->live.qps += change;
}

static uint64_t queue_bytes(const struct ibv_qp_cap *cap) { return ((uint64_t)cap->max_send_wr + cap->max_recv_wr) * QUEUE_ENTRY; }

static uint64_t own_cpus(void) {
  cpu_set_t set;
  uint64_t first = 0;
  if (sched_getaffinity(0, sizeof set, &set) == 0) memcpy(&first, &set, sizeof first);
  return first;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *ibv, struct ibv_qp_init_attr *init) {
  take_time(__func__);
  uint64_t cpus = own_cpus();
  EXCLUSIVE;
  struct pd *pd = PD(ibv);
  if (!alive(&pd->object, __func__)) return refuse(EINVAL);
  int error = call_fault(shard, __func__);
  if (error || (error = pd->device->dead ? EIO : check_wishes(pd, init))) return refuse(error);
  if (!pin(queue_bytes(&init->cap))) return refuse(ENOMEM);
  uint32_t receives = ring_size(init->cap.max_recv_wr);
  struct receive *ring = malloc(receives * sizeof *ring);
  struct qp *qp = ring ? table_take(&qps, sizeof *qp) : NULL;
  if (!qp) {
    free(ring);
    unpin(queue_bytes(&init->cap));
    return refuse(ENOMEM);
  }
  qp->ibv = (struct ibv_qp){
      .context = ibv->context,
      .qp_context = init->qp_context,
      .pd = ibv,
      .send_cq = init->send_cq,
      .recv_cq = init->recv_cq,
      .handle = qp->object.slot,
      .qp_num = qp->object.generation % NUMBER_GENERATIONS << SLOT_BITS | qp->object.slot,
      .qp_type = IBV_QPT_RC,
  };
  qp->device = pd->device;
  qp->attr.cap = init->cap;
  qp->creator_cpus = cpus;
  qp->signal_all = init->sq_sig_all;
  qp->ece_options = pd->device->is.ece_options;
  // This does not depend on what ran earlier in the process, as the number does.
  qp->random = (uint64_t)pd->device->fabric->live.qps << 32;
  qp->receive_ring = ring;
  qp->receive_mask = receives - 1;
  count_qp(qp, 1);
  return &qp->ibv;
}

void discard_work(struct qp *qp) {
  for (struct work *work; (work = qp->first); free(work)) qp->first = work->next;
  detach_completions(qp->ibv.send_cq, &qp->sends_retired);
  detach_completions(qp->ibv.recv_cq, &qp->receives_retired);
  qp->sends_retired = qp->sends;
  qp->receives_retired = qp->receives_used = qp->receives;
}

static int destroy(struct qp *qp) {
  EXCLUSIVE;
  if (!alive(&qp->object, "ibv_destroy_qp")) return EINVAL;
  discard_work(qp);
  forget_busy(qp);
  drop_events(CONTEXT(qp->ibv.context), &qp->ibv);
  free(qp->receive_ring);
  unpin(queue_bytes(&qp->attr.cap));
  count_qp(qp, -1);
  table_release(&qps, &qp->object);
  run_engine(shard, NULL);
  return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
  take_time(__func__);
  int error = destroy(QP(qp));
  if (error) return error;
  await_acknowledgements(qp);
  EXCLUSIVE;
  return release_fault(__func__);
}

int ibv_query_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init) {
  (void)mask;
  EXCLUSIVE;
  struct qp *qp = QP(ibv);
  int error = alive(&qp->object, __func__) ? call_fault(shard, __func__) : EINVAL;
  if (error) return error;
  *attr = qp->attr;
  ibv->state = attr->cur_qp_state = attr->qp_state;
  *init = (struct ibv_qp_init_attr){.qp_context = ibv->qp_context, .send_cq = ibv->send_cq, .recv_cq = ibv->recv_cq,
                                    .cap = attr->cap, .qp_type = IBV_QPT_RC, .sq_sig_all = qp->signal_all};
  return 0;
}

static int admit_ece(struct shard *shard, struct qp *qp, const char *call) {
  return alive(&qp->object, call) ? call_fault(shard, call) : EINVAL;
}

// Like mlx5, a device without ECE answers this and refuses only the next.
int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece) {
  EXCLUSIVE;
  int error = admit_ece(shard, QP(qp), __func__);
  if (!error) *ece = (struct ibv_ece){.vendor_id = ECE_VENDOR, .options = QP(qp)->ece_options};
  return error;
}

int ibv_set_ece(struct ibv_qp *ibv, struct ibv_ece *ece) {
  EXCLUSIVE;
  struct qp *qp = QP(ibv);
  int error = admit_ece(shard, qp, __func__);
  if (error || !qp->device->is.ece_options) return error ? error : EOPNOTSUPP;
  if (ece->vendor_id != ECE_VENDOR || ece->comp_mask || qp->attr.qp_state > IBV_QPS_INIT) {
    violation("attribute", "QP %u was given ECE of vendor %#x in state %d", ibv->qp_num, ece->vendor_id, qp->attr.qp_state);
    return EINVAL;
  }
  qp->ece_options = ece->options &= qp->device->is.ece_options;
  return 0;
}

size_t simnic_qps(struct simnic_qp *out, size_t room) {
  EXCLUSIVE;
  size_t count = 0;
  for (const struct qp *qp = NULL; (qp = next_qp(qp));) {
    if (count++ >= room) continue;
    const struct ibv_qp_attr *a = &qp->attr;
    *out = (struct simnic_qp){
        .number = qp->ibv.qp_num, .peer = a->dest_qp_num, .state = a->qp_state, .access = a->qp_access_flags,
        .port = a->port_num, .pkey_index = a->pkey_index, .mtu = a->path_mtu ? 128 << a->path_mtu : 0,
        .lid = a->ah_attr.dlid, .global = a->ah_attr.is_global, .gid_index = a->ah_attr.grh.sgid_index,
        .sl = a->ah_attr.sl, .traffic_class = a->ah_attr.grh.traffic_class,
        .timeout = a->timeout, .retries = a->retry_cnt, .rnr_retries = a->rnr_retry,
        .reads = a->max_rd_atomic, .peer_reads = a->max_dest_rd_atomic,
        .sends = a->cap.max_send_wr, .receives = a->cap.max_recv_wr, .max_inline = a->cap.max_inline_data,
        .ece_options = qp->ece_options, .send_wrs = qp->total_wrs, .bytes = qp->total_bytes, .creator_cpus = qp->creator_cpus};
    for (const struct work *work = qp->first; work; work = work->next) out->waiting++;
    memcpy(out->gid, a->ah_attr.grh.dgid.raw, sizeof out->gid);
    memcpy(out++->device, qp->device->is.name, SIMNIC_NAME);
  }
  return count;
}
