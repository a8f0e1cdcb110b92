// Races the data path's caller against a rival that takes the owner word, for ThreadSanitizer.
//
// In a Go process cgo orders every call between Go and C behind all earlier ones, which hides most
// races from the sanitizer. Here C plays Go's part: keelEnter stands for TCP's handler, and the rival for
// the goroutines of recovery, deregistration and reports. Only the data path's own atomics order the threads.
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#include "internal/datapath/net.h"
#include "internal/datapath/rma.h"

enum { OPERATIONS = 20000, IN_FLIGHT = 24, SIZE = 8, LANES = 2, CQ_DEPTH = 256 };

#define REQUIRE(condition) \
  if (!(condition)) fprintf(stderr, "%s:%d: %s does not hold\n", __FILE__, __LINE__, #condition), exit(1)

static char buffer[SIZE];

// A trial is a connection or a context, and what its caller and Go would do with it.
static struct trial {
  struct keel_head *head;
  // The rival's: one has the owner word, and the other reads as a report does, without it.
  void (*inspect)(void);
  void (*report)(void);
  // The caller's. post returns NULL for "retry".
  void *(*post)(unsigned n);
  bool (*test)(void *request);
  // A NIC's CQ, which the owner word guards.
  struct ibv_wc completions[CQ_DEPTH];
  unsigned queued, polled;
  bool over;
} trial;

static struct keel_net net;
static struct keel_rings rings;

// A NIC whose work is done as soon as it is posted, and a peer that fills each receive as soon as it is offered.

static void complete(uint64_t id) { trial.completions[trial.queued++ % CQ_DEPTH] = (struct ibv_wc){.wr_id = id, .imm_data = SIZE}; }

static void fill_receives(const struct ibv_sge *written) {
  const struct keel_credit *credits = (const struct keel_credit *)(uintptr_t)written->addr;
  for (size_t i = 0; i < written->length / sizeof *credits; i++)
    if (credits[i].tag == 0) complete(KEEL_ID_RECEIVE);
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **refused) {
  for (; wr; wr = wr->next) {
    if (trial.head == &net.head && net.kind == KEEL_RECEIVE) fill_receives(wr->sg_list);
    if (wr->send_flags & IBV_SEND_SIGNALED) complete(wr->wr_id);
  }
  return 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **refused) { return 0; }

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *out) {
  int count = 0;
  while (count < room && trial.polled != trial.queued) out[count++] = trial.completions[trial.polled++ % CQ_DEPTH];
  return count;
}

static struct ibv_context context = {.ops = {.poll_cq = poll_cq, .post_send = post_send, .post_recv = post_recv}};
static struct ibv_cq cq = {.context = &context};
static struct ibv_qp qp = {.context = &context};

static void add_free(struct keel_head *h, struct keel_request *r) {
  r->next = h->free;
  h->free = r;
}

// Two-sided.

static struct keel_region region = {.size = SIZE, .net = &net};

static void check_group(const struct keel_recv_group *g) {
  for (const struct keel_message *m = g->first; m; m = next_of(m)) REQUIRE(m->addr == (uintptr_t)buffer && m->size == SIZE);
}

// A socket that takes everything.
int keelEnter(struct keel_head *h, int event, struct keel_detail *detail) {
  REQUIRE(h->software && (event == KEEL_SUBMIT || event == KEEL_POLL));
  uint32_t seq = net.submitted;
  for (; seq != LOAD(net.posted); seq++) check_group(group_at(&net, seq));
  // Go's plain store of an aligned word promises this much.
  __atomic_store_n(&net.submitted, seq, __ATOMIC_RELAXED);
  return KEEL_OK;
}

static void inspect_net(void) {
  for (uint32_t seq = LOAD(net.done); seq != LOAD(net.posted); seq++) check_group(group_at(&net, seq));
  keel_net_submit(&net);
  keel_net_poll(&net);
}

static void report_net(void) {
  uint64_t done = LOAD(net.done);
  REQUIRE(done * SIZE <= LOAD(net.head.bytes) && done <= LOAD(net.posted) && done <= LOAD(net.head.taken));
}

// A place in the ring is reused long after its send has been tested.
static void offer_credit(uint32_t position) {
  struct keel_credit *credit = credit_at(&net, position);
  *credit = (struct keel_credit){.size = SIZE, .width = 1, .stripes = 1, .position = position};
  credit->stamp = keel_stamp((const keel_word *)credit);
}

static void *post_send_request(unsigned n) {
  struct keel_message *request;
  if (net.rings) offer_credit(n);
  REQUIRE(keel_isend(&net, buffer, SIZE, 0, &region, &request) == KEEL_OK);
  return request;
}

static void *post_receive(unsigned n) {
  struct keel_message *request;
  void *data[] = {buffer, buffer};
  size_t sizes[] = {SIZE, SIZE};
  int tags[] = {0, 1};
  struct keel_region *regions[] = {&region, &region};
  REQUIRE(keel_irecv(&net, 1 + n % 2, data, sizes, tags, regions, &request) == KEEL_OK);
  return request;
}

static bool test_message(void *request) {
  int done, sizes[KEEL_BUFFERS];
  REQUIRE(keel_test(request, &done, sizes) == KEEL_OK && (!done || sizes[0] == SIZE));
  return done;
}

static void prepare_net(enum keel_kind kind, bool software) {
  net = (struct keel_net){.head = {.software = software, .biased = keel_may_bias && !software, .ncqs = !software, .cqs = {&cq}},
                          .rings = software ? NULL : &rings, .kind = kind, .max_width = KEEL_BUFFERS, .max_size = SIZE,
                          .nlanes = 1, .stripes = 1, .max_piece = SIZE, .lanes = {{.qp = &qp, .adaptive_above = SIZE}}};
  region.addr = (uintptr_t)buffer;
  for (int i = 0; i < KEEL_CREDITS; i++) add_free(&net.head, &net.messages[i].r);
  for (int i = 0; i < KEEL_CREDITS + KEEL_BUFFERS; i++) rings.sizes[i] = SIZE;
  trial = (struct trial){.head = &net.head, .inspect = inspect_net, .report = report_net,
                         .post = kind == KEEL_SEND ? post_send_request : post_receive, .test = test_message};
}

// One-sided, with a send queue and a CQ so small that lanes wait for both.

static struct keel_rma rma;
static struct keel_lane lanes[LANES];
static struct keel_remote remotes[LANES] = {{.size = SIZE}, {.size = SIZE}};
static struct keel_window window = {.size = SIZE, .remotes = remotes, .id = 1};

static void inspect_lanes(void) {
  keel_rma_poll(&rma);
  for (int i = 0; i < LANES; i++)
    for (const struct keel_op *op = lanes[i].oldest; op; op = (const struct keel_op *)op->r.next) REQUIRE(op->size == SIZE);
}

static void report_lanes(void) {
  for (int i = 0; i < LANES; i++) {
    uint64_t finished = LOAD(lanes[i].finished);
    REQUIRE(finished <= LOAD(lanes[i].posted) && finished * SIZE <= LOAD(lanes[i].bytes));
  }
}

static void *post_put(unsigned n) {
  struct keel_op *request;
  struct keel_transfer transfer = {.local = {&window, 0}, .remote = {&window, 0}, .signal = {&window, 0}, .size = SIZE};
  bool hinted = n % 5;
  REQUIRE(keel_rma_post(&rma, 0, n % LANES, KEEL_PUT, transfer, n % 3 ? KEEL_SIGNAL_INC : KEEL_NO_SIGNAL, hinted, &request) == KEEL_OK);
  return request;
}

static bool test_put(void *request) {
  int done;
  REQUIRE(keel_rma_test(request, &done) == KEEL_OK);
  return done;
}

static void prepare_rma(void) {
  static struct keel_op ops[IN_FLIGHT];
  rma = (struct keel_rma){.head = {.biased = keel_may_bias, .ncqs = 1, .cqs = {&cq}}, .lanes = lanes, .indices = 1, .ranks = LANES, .nics = {{.budget = 12}}};
  for (int i = 0; i < LANES; i++) lanes[i] = (struct keel_lane){.connected = true, .qp = &qp, .slots = 8, .max_piece = SIZE};
  for (int i = 0; i < IN_FLIGHT; i++) add_free(&rma.head, &ops[i].r);
  trial = (struct trial){.head = &rma.head, .inspect = inspect_lanes, .report = report_lanes, .post = post_put, .test = test_put};
}

// The race. The count of turns is relaxed, so that it orders nothing.

static unsigned turns;

static void *rival(void *unused) {
  while (!LOAD(trial.over)) {
    keel_lock(trial.head);
    trial.inspect();
    keel_unlock(trial.head);
    trial.report();
    __atomic_fetch_add(&turns, 1, __ATOMIC_RELAXED);
    sched_yield();
  }
  return unused;
}

// Waiting for the rival now and then makes the threads interleave even on one busy processor.
static void await_turn(void) {
  for (unsigned start = __atomic_load_n(&turns, __ATOMIC_RELAXED); __atomic_load_n(&turns, __ATOMIC_RELAXED) - start < 2;) sched_yield();
}

static void race(const char *name) {
  pthread_t thread;
  REQUIRE(!pthread_create(&thread, NULL, rival, NULL));
  void *requests[IN_FLIGHT];
  for (unsigned posted = 0, finished = 0; finished < OPERATIONS;) {
    if (rand() % 256 == 0) await_turn();
    bool room = posted < OPERATIONS && posted - finished < IN_FLIGHT;
    if (room && (posted == finished || rand() % 2)) {
      requests[posted % IN_FLIGHT] = trial.post(posted);
      posted += requests[posted % IN_FLIGHT] != NULL;
    } else {
      finished += trial.test(requests[finished % IN_FLIGHT]);
    }
  }
  STORE(trial.over, true);
  pthread_join(thread, NULL);
  REQUIRE(trial.head->taken == trial.head->returned);
  printf("%s: %d operations\n", name, OPERATIONS);
}

int main(void) {
  prepare_net(KEEL_SEND, true);
  race("sends over TCP");
  prepare_net(KEEL_SEND, false);
  race("sends");
  prepare_net(KEEL_RECEIVE, false);
  race("receives");
  prepare_rma();
  race("puts");
}
