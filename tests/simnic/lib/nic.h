// The parts of the simulated NIC, and how they are locked.
//
// Everything that changes what a work request may do (objects, states, ports, faults)
// happens under the exclusive lock, and so does every request that waits or fails. A
// request that can succeed at once runs under the shared lock, of which each thread has its
// own word. So once ibv_dereg_mr or ibv_modify_qp returns, no transfer is under way.
// Order: the world, a send queue, a receive queue, a completion queue, the events.
#ifndef SIMNIC_NIC_H
#define SIMNIC_NIC_H

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "../simnic.h"

// The header wraps these in macros, and here they are defined.
#undef ibv_get_device_list
#undef ibv_query_port
#undef ibv_reg_mr

#define OUTER(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))
#define PEEK(word) atomic_load_explicit(&(word), memory_order_acquire)
#define PUBLISH(word, value) atomic_store_explicit(&(word), (value), memory_order_release)
#define NEVER UINT64_MAX

enum { CACHE_LINES = 128, PSN_MASK = 0xffffff };

// lock.c

typedef atomic_bool spinlock;
void spin_lock(spinlock *lock);
void spin_unlock(spinlock *lock);

// A thread's word of the shared lock, and the totals that it guards.
struct shard {
  _Alignas(CACHE_LINES) spinlock lock;
  struct simnic_counters totals;
};
struct shard *lock_shared(void);
void unlock_shared(struct shard *shard);
struct shard *lock_world(void);
void unlock_world(struct shard **unused);
void sum_totals(struct simnic_counters *out);
void zero_totals(void);

// Holds the exclusive lock until the end of the block, and names the shard to count in.
#define EXCLUSIVE struct shard *shard __attribute__((cleanup(unlock_world), unused)) = lock_world()

// Changes whenever the exclusive lock is released, which makes cached routes stale.
extern uint64_t world_epoch;

// table.c

// Objects are recycled but never freed, so that the use of a destroyed one can be reported.
struct object {
  uint32_t slot, generation;
  bool live;
  struct object *next_free;
};

enum { SLOT_BITS = 20, SLOTS = 1 << SLOT_BITS };

struct table {
  uint32_t used; // slot 0 is never given out
  struct object *oldest_free, *newest_free;
  struct object *slots[SLOTS];
};
// Returns a zeroed object of size bytes that starts with a struct object, or NULL.
void *table_take(struct table *table, size_t size);
void table_release(struct table *table, struct object *object);
void *table_at(const struct table *table, uint32_t slot);
// Reports a violation unless the object is live.
bool alive(const struct object *object, const char *call);
void *refuse(int error);

// control.c

// Sleeps for as long as a control call takes. The caller holds no lock.
void take_time(const char *call);
void sleep_in_kernel(uint64_t ns);
// Counts memory as pinned, unless that would pass the limit.
bool pin(uint64_t bytes);
void unpin(uint64_t bytes);
enum { QUEUE_ENTRY = 64 }; // bytes

// topology.c

struct port {
  struct simnic_port is;
  bool blackhole, held;
  struct simnic_impairment impairment;
  uint64_t sending_until, receiving_until; // at a limited rate
};

struct device {
  struct ibv_device ibv;
  struct simnic_device is;
  struct fabric *fabric;
  struct port *ports;
  struct context *contexts;
  int qps;
  bool dead;
};

// One configuration of the hardware, which lasts while it is current, listed or open.
struct fabric {
  struct simnic_topology is;
  struct simnic_counters live;
  int references;
  struct device devices[];
};
struct fabric *current_fabric(void);
void release_fabric(struct fabric *fabric);
struct port *port_of(const struct device *device, unsigned number);
const struct simnic_gid *gid_at(const struct port *port, unsigned index);

// device.c and event.c

struct context {
  struct object object;
  struct device *device;
  struct context *next;
  int children;
  struct event *events;
  struct verbs_context verbs;
};
#define CONTEXT(c) OUTER(c, struct context, verbs.context)

void raise_event(struct context *context, struct ibv_async_event event);
void raise_device_event(struct device *device, enum ibv_event_type type, int port);
// Drops the unread events about a QP or CQ, or all of them if element is NULL.
void drop_events(struct context *context, const void *element);
// Waits, as libibverbs does, until the events read about a QP or CQ are acknowledged.
void await_acknowledgements(const void *element);

// memory.c and gpu.c

struct pd {
  struct object object;
  struct ibv_pd ibv;
  struct device *device;
  int children;
};
#define PD(p) OUTER(p, struct pd, ibv)

struct mr {
  struct object object;
  struct ibv_mr ibv;
  uint64_t iova;
  char *bytes; // where the NIC finds iova
  unsigned access;
  struct gpu *gpu;
  bool dmabuf;
  bool unreachable;
};

struct gpu {
  struct gpu *next;
  struct simnic_gpu is;
  size_t size;
  uint64_t inode;
  int references;
  bool adopted; // its owner maps and unmaps the device pointer
};
struct gpu *gpu_at(uint64_t addr);
// One file can be mapped twice. The mapping that holds addr is preferred.
struct gpu *gpu_of_inode(uint64_t inode, uint64_t addr);
void release_gpu(struct gpu *gpu);

// What a key, an address and a length lead to.
struct span {
  char *bytes; // NULL if refused
  bool any_order; // the pieces of one write need not land in rising order
  const char *rule; // the rule that was broken, or NULL if the registration has only ended
};
struct span translate(const struct ibv_pd *pd, uint32_t key, bool remote, uint64_t addr, uint64_t size, unsigned access);

// land.c

void land(char *to, const char *from, size_t size);
// Lands one part of a torn write. tear is a random number that says which pieces are early.
enum part { EARLY_PART, LATE_PART };
void land_part(struct span target, const char *from, size_t size, uint64_t tear, enum part part);

// cq.c

struct cqe {
  struct ibv_wc wc;
  _Atomic uint32_t *retired; // polling stores upto here, which frees the slots of a work queue
  uint32_t upto;
};

struct cq {
  struct object object;
  struct ibv_cq ibv;
  int children;
  spinlock lock;
  _Atomic uint32_t head, tail;
  uint32_t mask;
  bool overflowed;
  struct cqe *ring;
  struct cqe lost; // takes an entry for which the ring has no room
};
#define CQ(c) OUTER(c, struct cq, ibv)

// An entry is filled in place between these two, since copying one just built stalls the processor.
struct cqe *begin_completion(struct shard *shard, struct ibv_cq *cq);
void end_completion(struct ibv_cq *cq);
// Keeps the completions of a queue that is going away from freeing its slots.
void detach_completions(struct ibv_cq *cq, const _Atomic uint32_t *retired);
// Turns the completions of a queue pair that have not been polled into flushes.
void flush_completions(struct ibv_cq *cq, uint32_t qp_number);
// Raises the queue's event, and loses every later completion. The caller has the queue's lock or the world's.
void overrun(struct cq *cq);
int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *out);
uint32_t ring_size(uint32_t entries);

// qp.c, state.c and route.c

struct receive {
  uint64_t id;
  struct ibv_sge sge;
};

// A send-queue request that could not be finished at once.
struct work {
  struct work *next;
  struct ibv_send_wr wr;
  struct ibv_sge sge;
  uint32_t upto;
  uint64_t posted, due, deadline;
  uint32_t paced; // how many of its bytes have had their turn on a slow link
  uint8_t losses;
  bool lost; // it is due when its queue pair times out, or when a later request shows the gap
  uint64_t tear; // not 0 once its early part has landed
  bool counted, delivered, acknowledged;
  char inlined[];
};

struct qp {
  struct object object;
  struct ibv_qp ibv;
  struct device *device;
  struct ibv_qp_attr attr; // qp_state is the true state; ibv.state is what the user last saw
  struct simnic_gid source;
  uint32_t ece_options;
  uint64_t creator_cpus;
  bool signal_all, held, blackhole, accused;
  bool fatal; // it completes nothing more, not even as flushed

  spinlock send_lock;
  uint32_t sends;
  _Atomic uint32_t sends_retired;
  struct qp *peer; // valid while routed_at is world_epoch
  uint64_t routed_at, random, total_wrs, total_bytes;
  struct work *first, *last;
  struct qp *next_busy;
  bool busy;

  _Alignas(64) spinlock receive_lock;
  uint32_t receives, receives_used, receive_mask;
  _Atomic uint32_t receives_retired;
  struct receive *receive_ring;
  bool starved; // a request waits for a receive
};
#define QP(q) OUTER(q, struct qp, ibv)

struct qp *qp_numbered(uint32_t number);
struct qp *next_qp(const struct qp *after);
// Enters the error state and flushes both queues.
void halt(struct shard *shard, struct qp *qp);
void discard_work(struct qp *qp);
struct port *qp_port(const struct qp *qp);

enum path { PATH_OPEN, PATH_HELD, PATH_EARLY, PATH_DEAD };
// Sets *peer to the queue pair that is addressed, even where the path to it is not open.
enum path find_path(struct qp *qp, struct qp **peer);

// Whether the neighbour to which a queue pair is to be connected would answer ARP.
bool resolves(const struct qp *qp, const struct ibv_ah_attr *ah);

// wire.c

bool impaired(const struct qp *qp, const struct qp *peer);
enum crossing { CROSSES, REQUEST_LOST, ANSWER_LOST };
enum crossing cross(const struct qp *qp, const struct qp *peer, const struct ibv_send_wr *wr);
bool loses_packet(const struct qp *qp, const struct qp *peer, uint64_t random);
// Gives a request its next turn on a slow link, which ends when it is due. Returns false if it needs none.
bool pace(const struct qp *qp, const struct qp *peer, struct work *work, uint64_t now);

// post.c, execute.c and engine.c

int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);

struct outcome {
  enum ibv_wc_status status; // IBV_WC_RNR_RETRY_EXC_ERR if no receive is posted yet
  const char *rule;          // set if the request itself is at fault
};
// Carries out a request, or has no effect at all.
struct outcome execute(struct shard *shard, struct qp *qp, struct qp *peer, const struct ibv_send_wr *wr);
// Lands the early part of a request, if it is a write that can be torn. execute then lands the rest.
bool land_early(const struct qp *qp, const struct qp *peer, const struct ibv_send_wr *wr, uint64_t tear);
struct span local_span(const struct qp *qp, const struct ibv_send_wr *wr);
uint32_t length_of(const struct ibv_send_wr *wr);
bool fetches(const struct ibv_send_wr *wr);
bool is_atomic(const struct ibv_send_wr *wr);
void finish_send(struct shard *shard, struct qp *qp, const struct ibv_send_wr *wr, uint32_t upto, enum ibv_wc_status status);
// Fails the oldest receive, which must exist.
void fail_receive(struct shard *shard, struct qp *qp, enum ibv_wc_status status);

extern uint64_t mode_seed;
uint64_t scramble(uint64_t x);
uint64_t draw_delay(struct qp *qp);
uint64_t now_ns(void);
// Marks the queue pair, if any, as having work, and does all the work that can be done.
void run_engine(struct shard *shard, struct qp *qp);
// Does the work that has fallen due. The caller holds no lock.
void help_engine(void);
void forget_busy(struct qp *qp);

// fault.c and ports.c

__attribute__((format(printf, 2, 3), cold)) void violation(const char *rule, const char *format, ...);
// These count a call, and return the errno with which it is to fail, or 0.
int call_fault(struct shard *shard, const char *call);
int release_fault(const char *call);
int poll_fault(void);
int event_fault(void);
bool wr_faults_armed(void);
// Counts a request, and returns the fault that it meets, if any.
bool wr_fault(const struct device *device, uint32_t size, struct simnic_wr_fault *out);
void flip_port(struct device *device, int number, enum simnic_switch which, bool on);

#endif
