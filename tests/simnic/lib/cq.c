// Completion queues, which hold exactly as many entries as were asked for.
#include "nic.h"

static struct table cqs;

uint32_t ring_size(uint32_t entries) {
  uint32_t size = 1;
  while (size < entries) size *= 2;
  return size;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *ibv, int depth, void *user, struct ibv_comp_channel *channel, int vector) {
  take_time(__func__);
  EXCLUSIVE;
  struct context *context = CONTEXT(ibv);
  if (!alive(&context->object, __func__)) return refuse(EINVAL);
  int error = call_fault(shard, __func__);
  if (error || context->device->dead) return refuse(error ? error : EIO);
  if (depth < 1 || depth > context->device->is.max_cqes || channel || vector) return refuse(EINVAL);
  if (!pin((uint64_t)depth * QUEUE_ENTRY)) return refuse(ENOMEM);
  struct cqe *ring = malloc(ring_size(depth) * sizeof *ring);
  struct cq *cq = ring ? table_take(&cqs, sizeof *cq) : NULL;
  if (!cq) {
    free(ring);
    unpin((uint64_t)depth * QUEUE_ENTRY);
    return refuse(ENOMEM);
  }
  cq->ibv = (struct ibv_cq){.context = ibv, .cq_context = user, .handle = cq->object.slot, .cqe = depth};
  cq->ring = ring;
  cq->mask = ring_size(depth) - 1;
  context->children++;
  context->device->fabric->live.cqs++;
  return &cq->ibv;
}

static int destroy(struct cq *cq) {
  EXCLUSIVE;
  if (!alive(&cq->object, "ibv_destroy_cq")) return EINVAL;
  struct context *context = CONTEXT(cq->ibv.context);
  if (cq->children) {
    violation("busy", "a completion queue of %s was destroyed before its queue pairs", context->device->is.name);
    return EBUSY;
  }
  drop_events(context, &cq->ibv);
  unpin((uint64_t)cq->ibv.cqe * QUEUE_ENTRY);
  context->children--;
  context->device->fabric->live.cqs--;
  spin_lock(&cq->lock);
  free(cq->ring);
  table_release(&cqs, &cq->object);
  spin_unlock(&cq->lock);
  return 0;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
  take_time(__func__);
  int error = destroy(CQ(cq));
  if (error) return error;
  await_acknowledgements(cq);
  EXCLUSIVE;
  return release_fault(__func__);
}

// As on hardware, polling does not fail. It gives the entries that were there, and then none.
void overrun(struct cq *cq) {
  if (cq->overflowed) return;
  cq->overflowed = true;
  raise_event(CONTEXT(cq->ibv.context), (struct ibv_async_event){.element.cq = &cq->ibv, .event_type = IBV_EVENT_CQ_ERR});
}

__attribute__((cold)) static struct cqe *lose_completion(struct cq *cq) {
  if (!cq->overflowed)
    violation("cq-overflow", "a completion queue of %d entries on %s overflowed", cq->ibv.cqe, cq->ibv.context->device->name);
  overrun(cq);
  return &cq->lost;
}

struct cqe *begin_completion(struct shard *shard, struct ibv_cq *ibv) {
  struct cq *cq = CQ(ibv);
  shard->totals.completions++;
  spin_lock(&cq->lock);
  uint32_t tail = PEEK(cq->tail);
  if (tail - PEEK(cq->head) == (uint32_t)ibv->cqe) return lose_completion(cq);
  return &cq->ring[tail & cq->mask];
}

void end_completion(struct ibv_cq *ibv) {
  struct cq *cq = CQ(ibv);
  if (!cq->overflowed) PUBLISH(cq->tail, PEEK(cq->tail) + 1);
  spin_unlock(&cq->lock);
}

// The completions themselves stay, as they do on Soft-RoCE.
void detach_completions(struct ibv_cq *ibv, const _Atomic uint32_t *retired) {
  struct cq *cq = CQ(ibv);
  spin_lock(&cq->lock);
  for (uint32_t i = cq->head; i != cq->tail; i++)
    if (cq->ring[i & cq->mask].retired == retired) cq->ring[i & cq->mask].retired = NULL;
  spin_unlock(&cq->lock);
}

void flush_completions(struct ibv_cq *ibv, uint32_t qp_number) {
  struct cq *cq = CQ(ibv);
  spin_lock(&cq->lock);
  for (uint32_t i = cq->head; i != cq->tail; i++) {
    struct ibv_wc *wc = &cq->ring[i & cq->mask].wc;
    if (wc->qp_num == qp_number) *wc = (struct ibv_wc){.wr_id = wc->wr_id, .status = IBV_WC_WR_FLUSH_ERR, .qp_num = qp_number};
  }
  spin_unlock(&cq->lock);
}

static int take(struct cq *cq, int room, struct ibv_wc *out) {
  if (!alive(&cq->object, "ibv_poll_cq")) return -1;
  uint32_t head = PEEK(cq->head), tail = PEEK(cq->tail);
  int count = 0;
  for (; count < room && head != tail; count++) {
    const struct cqe *cqe = &cq->ring[head++ & cq->mask];
    out[count] = cqe->wc;
    if (cqe->retired) PUBLISH(*cqe->retired, cqe->upto);
  }
  PUBLISH(cq->head, head);
  return count;
}

int poll_cq(struct ibv_cq *ibv, int room, struct ibv_wc *out) {
  struct cq *cq = CQ(ibv);
  if (poll_fault()) return -1;
  if (PEEK(cq->head) == PEEK(cq->tail) && cq->object.live) {
    help_engine();
    return 0;
  }
  spin_lock(&cq->lock);
  int count = take(cq, room, out);
  spin_unlock(&cq->lock);
  return count;
}
