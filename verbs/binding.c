#include "binding.h"

#include <dlfcn.h>
#include <endian.h>
#include <errno.h>
#include <stdio.h>

struct keel_ibv keel_ibv_library;

// Verbs fail with an errno, with its negative, or with -1 and errno set.
static int failure(int result) {
  if (result == -1) return errno ? errno : EIO;
  return result < 0 ? -result : result;
}

int keel_ibv_load(struct keel_ibv *v, const char *preferred, char *why, size_t size) {
  // The library is never closed: its providers cannot be unloaded safely.
  void *library = *preferred ? dlopen(preferred, RTLD_NOW | RTLD_LOCAL) : NULL;
  if (!library) library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) {
    snprintf(why, size, "%s", dlerror());
    return -1;
  }
#define FIND(name) v->fn_##name = (__typeof__(name) *)dlsym(library, #name);
#define NEED(name)                                         \
  if (!v->fn_##name) {                                     \
    snprintf(why, size, "libibverbs.so.1 lacks " #name);   \
    return -1;                                             \
  }
  KEEL_IBV_REQUIRED(FIND) KEEL_IBV_OPTIONAL(FIND) KEEL_IBV_REQUIRED(NEED)
  v->fn_ibv_query_port_speed = dlsym(library, "ibv_query_port_speed");
  // This fails if the host has registered memory already, and is not needed on
  // kernels that copy pinned pages at fork. Neither is a reason to stop.
  v->fn_ibv_fork_init();
  return 0;
}

struct ibv_device **keel_ibv_get_device_list(const struct keel_ibv *v, int *n) { return v->fn_ibv_get_device_list(n); }

void keel_ibv_free_device_list(const struct keel_ibv *v, struct ibv_device **list) { v->fn_ibv_free_device_list(list); }

struct ibv_context *keel_ibv_open_device(const struct keel_ibv *v, struct ibv_device *device) {
  struct ibv_context *context = v->fn_ibv_open_device(device);
  if (context) keel_ibv_keep_from_children(context);
  return context;
}

int keel_ibv_close_device(const struct keel_ibv *v, struct ibv_context *context) {
  keel_ibv_forget_file(context);
  return failure(v->fn_ibv_close_device(context));
}

int keel_ibv_query_device(const struct keel_ibv *v, struct ibv_context *context, struct ibv_device_attr *attr) {
  return failure(v->fn_ibv_query_device(context, attr));
}

int keel_ibv_query_port(const struct keel_ibv *v, struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr,
                        unsigned *speed) {
  // Newer libraries report XDR in active_speed_ex, at byte 52, which older headers lack.
  union {
    struct ibv_port_attr attr;
    uint32_t words[14];
  } wide = {.words = {0}};
  // The exported function fills only the oldest form of the structure.
  struct verbs_context *extended = verbs_get_ctx_op(context, query_port);
  int err = failure(extended ? extended->query_port(context, port, &wide.attr, sizeof wide)
                             : v->fn_ibv_query_port(context, port, (struct _compat_ibv_port_attr *)&wide.attr));
  *attr = wide.attr;
  *speed = wide.words[13] ? wide.words[13] : attr->active_speed;
  return err;
}

int keel_ibv_query_port_speed(const struct keel_ibv *v, struct ibv_context *context, uint8_t port, uint64_t *speed) {
  return v->fn_ibv_query_port_speed ? failure(v->fn_ibv_query_port_speed(context, port, speed)) : EOPNOTSUPP;
}

int keel_ibv_query_pkey(const struct keel_ibv *v, struct ibv_context *context, uint8_t port, int index, uint16_t *pkey) {
  __be16 wire = 0;
  int err = v->fn_ibv_query_pkey ? failure(v->fn_ibv_query_pkey(context, port, index, &wire)) : EOPNOTSUPP;
  *pkey = be16toh(wire);
  return err;
}

int keel_ibv_query_gid(const struct keel_ibv *v, struct ibv_context *context, uint8_t port, int index,
                       struct ibv_gid_entry *entry, int *typed) {
  *typed = v->fn__ibv_query_gid_ex != NULL;
  if (*typed) return failure(v->fn__ibv_query_gid_ex(context, port, (uint32_t)index, entry, 0, sizeof *entry));
  return failure(v->fn_ibv_query_gid(context, port, index, &entry->gid));
}

int keel_ibv_next_event(const struct keel_ibv *v, struct ibv_context *context, struct keel_ibv_event *out) {
  struct ibv_async_event event;
  int err = failure(v->fn_ibv_get_async_event(context, &event));
  if (err) return err;
  *out = (struct keel_ibv_event){.type = event.event_type, .text = v->fn_ibv_event_type_str(event.event_type)};
  switch (event.event_type) {
  case IBV_EVENT_QP_FATAL:
  case IBV_EVENT_QP_REQ_ERR:
  case IBV_EVENT_QP_ACCESS_ERR:
    out->qp = event.element.qp->qp_num;
    break;
  case IBV_EVENT_CQ_ERR:
    out->cq = (uintptr_t)event.element.cq;
    break;
  case IBV_EVENT_PORT_ACTIVE:
  case IBV_EVENT_PORT_ERR:
  case IBV_EVENT_LID_CHANGE:
  case IBV_EVENT_PKEY_CHANGE:
  case IBV_EVENT_SM_CHANGE:
  case IBV_EVENT_CLIENT_REREGISTER:
  case IBV_EVENT_GID_CHANGE:
    out->port = (uint32_t)event.element.port_num;
    break;
  default:
    break;
  }
  v->fn_ibv_ack_async_event(&event);
  return 0;
}

struct ibv_pd *keel_ibv_alloc_pd(const struct keel_ibv *v, struct ibv_context *context) {
  return v->fn_ibv_alloc_pd(context);
}

int keel_ibv_dealloc_pd(const struct keel_ibv *v, struct ibv_pd *pd) { return failure(v->fn_ibv_dealloc_pd(pd)); }

struct ibv_mr *keel_ibv_reg_mr(const struct keel_ibv *v, struct ibv_pd *pd, uint64_t addr, size_t size, unsigned access) {
  void *start = (void *)(uintptr_t)addr;
  if (access & IBV_ACCESS_RELAXED_ORDERING) return v->fn_ibv_reg_mr_iova2(pd, start, size, addr, access);
  return v->fn_ibv_reg_mr(pd, start, size, (int)access);
}

struct ibv_mr *keel_ibv_reg_dmabuf_mr(const struct keel_ibv *v, struct ibv_pd *pd, uint64_t offset, size_t size,
                                      uint64_t addr, int fd, unsigned access) {
  if (v->fn_ibv_reg_dmabuf_mr) return v->fn_ibv_reg_dmabuf_mr(pd, offset, size, addr, fd, (int)access);
  errno = EOPNOTSUPP;
  return NULL;
}

int keel_ibv_dereg_mr(const struct keel_ibv *v, struct ibv_mr *mr) { return failure(v->fn_ibv_dereg_mr(mr)); }

struct ibv_cq *keel_ibv_create_cq(const struct keel_ibv *v, struct ibv_context *context, int depth) {
  return v->fn_ibv_create_cq(context, depth, NULL, NULL, 0);
}

int keel_ibv_destroy_cq(const struct keel_ibv *v, struct ibv_cq *cq) { return failure(v->fn_ibv_destroy_cq(cq)); }

struct ibv_qp *keel_ibv_create_qp(const struct keel_ibv *v, struct ibv_pd *pd, struct ibv_qp_init_attr *attr) {
  return v->fn_ibv_create_qp(pd, attr);
}

int keel_ibv_modify_qp(const struct keel_ibv *v, struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
  return failure(v->fn_ibv_modify_qp(qp, attr, mask));
}

int keel_ibv_destroy_qp(const struct keel_ibv *v, struct ibv_qp *qp) { return failure(v->fn_ibv_destroy_qp(qp)); }

int keel_ibv_query_ece(const struct keel_ibv *v, struct ibv_qp *qp, struct ibv_ece *ece) {
  return v->fn_ibv_query_ece ? failure(v->fn_ibv_query_ece(qp, ece)) : EOPNOTSUPP;
}

int keel_ibv_set_ece(const struct keel_ibv *v, struct ibv_qp *qp, struct ibv_ece *ece) {
  return v->fn_ibv_set_ece ? failure(v->fn_ibv_set_ece(qp, ece)) : EOPNOTSUPP;
}

int keel_ibv_post_send(struct ibv_qp *qp, struct ibv_send_wr wr, struct ibv_sge sge) {
  struct ibv_send_wr *bad;
  wr.sg_list = &sge;
  wr.num_sge = sge.length > 0;
  return failure(ibv_post_send(qp, &wr, &bad));
}

int keel_ibv_post_empty_recvs(struct ibv_qp *qp, uint64_t id, int n) {
  if (n <= 0) return 0;
  struct ibv_recv_wr chain[n], *bad;
  for (int i = 0; i < n; i++) chain[i] = (struct ibv_recv_wr){.wr_id = id, .next = i + 1 < n ? &chain[i + 1] : NULL};
  return failure(ibv_post_recv(qp, chain, &bad));
}
