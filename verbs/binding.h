// Calls into libibverbs, which is opened at run time so that Keel loads without it.
// Functions that return int give 0 or a positive errno; the others set errno.
#ifndef KEEL_VERBS_BINDING_H
#define KEEL_VERBS_BINDING_H

#include <infiniband/verbs.h>

// Entry points that every libibverbs has, and those that only newer ones do.
#define KEEL_IBV_REQUIRED(X)                                                                     \
  X(ibv_fork_init) X(ibv_get_device_list) X(ibv_free_device_list) X(ibv_open_device)             \
  X(ibv_close_device) X(ibv_query_device) X(ibv_query_port) X(ibv_query_gid)                     \
  X(ibv_get_async_event) X(ibv_ack_async_event) X(ibv_event_type_str) X(ibv_alloc_pd)            \
  X(ibv_dealloc_pd) X(ibv_reg_mr) X(ibv_dereg_mr) X(ibv_create_cq) X(ibv_destroy_cq)             \
  X(ibv_create_qp) X(ibv_modify_qp) X(ibv_destroy_qp)
#define KEEL_IBV_OPTIONAL(X) \
  X(ibv_reg_mr_iova2) X(ibv_reg_dmabuf_mr) X(_ibv_query_gid_ex) X(ibv_query_ece) X(ibv_set_ece) \
  X(ibv_query_pkey)

struct keel_ibv {
#define KEEL_IBV_FIELD(name) __typeof__(name) *fn_##name;
  KEEL_IBV_REQUIRED(KEEL_IBV_FIELD) KEEL_IBV_OPTIONAL(KEEL_IBV_FIELD)
#undef KEEL_IBV_FIELD
  // This one is newer than the headers. It counts in 100 Mbit/s.
  int (*fn_ibv_query_port_speed)(struct ibv_context *context, uint32_t port, uint64_t *speed);
};

// It lives in C, because cgo refuses a pointer to a Go global that holds pointers.
extern struct keel_ibv keel_ibv_library;

// An asynchronous event, copied out so that it is acknowledged at once.
struct keel_ibv_event {
  enum ibv_event_type type;
  uint32_t port, qp;
  uint64_t cq;
  const char *text;
};

// Tries the preferred file, unless it is "", and then the usual one. Returns 0, or -1 with the reason in why.
int keel_ibv_load(struct keel_ibv *v, const char *preferred, char *why, size_t size);

struct ibv_device **keel_ibv_get_device_list(const struct keel_ibv *v, int *n);
void keel_ibv_free_device_list(const struct keel_ibv *v, struct ibv_device **list);
struct ibv_context *keel_ibv_open_device(const struct keel_ibv *v, struct ibv_device *device);
int keel_ibv_close_device(const struct keel_ibv *v, struct ibv_context *context);
int keel_ibv_query_device(const struct keel_ibv *v, struct ibv_context *context, struct ibv_device_attr *attr);
// Sets *speed to the widest form of the lane speed that the library reports.
int keel_ibv_query_port(const struct keel_ibv *v, struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr,
                        unsigned *speed);
int keel_ibv_query_port_speed(const struct keel_ibv *v, struct ibv_context *context, uint8_t port, uint64_t *speed);
// Sets *pkey in the host's byte order.
int keel_ibv_query_pkey(const struct keel_ibv *v, struct ibv_context *context, uint8_t port, int index, uint16_t *pkey);
// Sets *typed to whether entry->gid_type is known.
int keel_ibv_query_gid(const struct keel_ibv *v, struct ibv_context *context, uint8_t port, int index,
                       struct ibv_gid_entry *entry, int *typed);
int keel_ibv_next_event(const struct keel_ibv *v, struct ibv_context *context, struct keel_ibv_event *out);
struct ibv_pd *keel_ibv_alloc_pd(const struct keel_ibv *v, struct ibv_context *context);
int keel_ibv_dealloc_pd(const struct keel_ibv *v, struct ibv_pd *pd);
struct ibv_mr *keel_ibv_reg_mr(const struct keel_ibv *v, struct ibv_pd *pd, uint64_t addr, size_t size, unsigned access);
struct ibv_mr *keel_ibv_reg_dmabuf_mr(const struct keel_ibv *v, struct ibv_pd *pd, uint64_t offset, size_t size,
                                      uint64_t addr, int fd, unsigned access);
int keel_ibv_dereg_mr(const struct keel_ibv *v, struct ibv_mr *mr);
struct ibv_cq *keel_ibv_create_cq(const struct keel_ibv *v, struct ibv_context *context, int depth);
int keel_ibv_destroy_cq(const struct keel_ibv *v, struct ibv_cq *cq);
struct ibv_qp *keel_ibv_create_qp(const struct keel_ibv *v, struct ibv_pd *pd, struct ibv_qp_init_attr *attr);
int keel_ibv_modify_qp(const struct keel_ibv *v, struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask);
int keel_ibv_destroy_qp(const struct keel_ibv *v, struct ibv_qp *qp);
int keel_ibv_query_ece(const struct keel_ibv *v, struct ibv_qp *qp, struct ibv_ece *ece);
int keel_ibv_set_ece(const struct keel_ibv *v, struct ibv_qp *qp, struct ibv_ece *ece);
// Posts one request with at most one buffer, which is linked in here because Go may not.
int keel_ibv_post_send(struct ibv_qp *qp, struct ibv_send_wr wr, struct ibv_sge sge);
// Posts n receive requests without buffers, which is all that a write with immediate data needs.
int keel_ibv_post_empty_recvs(struct ibv_qp *qp, uint64_t id, int n);

// A forked child lets go of a device from the first call until the second; see fork.c.
void keel_ibv_keep_from_children(const struct ibv_context *context);
void keel_ibv_forget_file(const struct ibv_context *context);

#endif
