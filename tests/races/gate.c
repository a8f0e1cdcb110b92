// Races the gate's driving thread against a rival that takes the owner word, for ThreadSanitizer.
//
// In a Go process cgo orders every call between Go and C behind all earlier ones, which hides most
// races from the sanitizer. Here C plays Go's part: keelEnter stands for the handlers, and the rival for
// the goroutines of recovery, deregistration and reports. Only the gate's own atomics order the threads.
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#include "internal/gate/post.h"

enum { OPERATIONS = 20000, IN_FLIGHT = 24, SIZE = 8, LANES = 2 };

#define REQUIRE(condition) \
  if (!(condition)) fprintf(stderr, "%s:%d: %s does not hold\n", __FILE__, __LINE__, #condition), exit(1)

static char buffer[SIZE];

// A trial is a gate, what Go would do with it, and a NIC whose work is done as soon as it is posted.
// The owner word guards what the first two functions touch.
static struct trial {
  struct keel_head *head;
  void (*submit)(void);
  void (*inspect)(void);
  // These are the driving thread's. post returns NULL for "retry".
  void *(*post)(unsigned n);
  bool (*test)(void *request);
  struct ibv_wc completions[IN_FLIGHT];
  unsigned queued, polled;
  bool over;
} trial;

static void complete(uint64_t id) { trial.completions[trial.queued++ % IN_FLIGHT] = (struct ibv_wc){.wr_id = id, .imm_data = SIZE}; }

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *out) {
  (void)cq;
  int count = 0;
  while (count < room && trial.polled != trial.queued) out[count++] = trial.completions[trial.polled++ % IN_FLIGHT];
  return count;
}

static struct ibv_context context = {.ops.poll_cq = poll_cq};
static struct ibv_cq cq = {.context = &context};

void keelEnter(struct keel_head *h, int event) {
  (void)h;
  if (event == KEEL_WARM) return;
  REQUIRE(event == KEEL_SUBMIT || event == KEEL_POLL);
  trial.submit();
}

static void add_free(struct keel_head *h, struct keel_request *r) {
  r->next = h->free;
  h->free = r;
}

// Two-sided: a sender over TCP, and a receiver over verbs.

static struct keel_net net;
static struct keel_region region = {.size = SIZE, .net = &net};

static void check_group(const struct keel_group *g) {
  for (const struct keel_message *m = g->first; m; m = (const struct keel_message *)m->r.next)
    REQUIRE(m->addr == (uintptr_t)buffer && m->size == SIZE);
}

static void submit_groups(void) {
  uint32_t seq = net.submitted;
  for (; seq != LOAD(net.posted); seq++) {
    struct keel_group *g = &net.groups[seq % KEEL_WINDOW];
    check_group(g);
    g->lanes = !net.head.software;
    if (g->lanes) complete(KEEL_ID_RECEIVE);
  }
  // Go's plain store of an aligned word promises this much.
  __atomic_store_n(&net.submitted, seq, __ATOMIC_RELAXED);
}

static void inspect_net(void) {
  for (uint32_t seq = LOAD(net.done); seq != LOAD(net.posted); seq++) check_group(&net.groups[seq % KEEL_WINDOW]);
  keel_net_submit(&net);
  keel_net_poll(&net);
}

static void *post_message(unsigned n) {
  struct keel_message *request;
  void *data[] = {buffer, buffer};
  size_t sizes[] = {SIZE, SIZE};
  struct keel_region *regions[] = {&region, &region};
  int result = net.kind == KEEL_SEND ? keel_isend(&net, buffer, SIZE, 0, &region, &request)
                                     : keel_irecv(&net, 1 + n % 2, data, sizes, NULL, regions, &request);
  REQUIRE(result == KEEL_OK);
  return request;
}

static bool test_message(void *request) {
  int done, sizes[KEEL_GROUP];
  REQUIRE(keel_test(request, &done, sizes) == KEEL_OK && (!done || sizes[0] == SIZE));
  return done;
}

static void prepare_net(enum keel_kind kind) {
  static struct keel_message messages[KEEL_CREDITS];
  static uint32_t sizes[KEEL_CREDITS + KEEL_GROUP];
  bool software = kind == KEEL_SEND;
  net = (struct keel_net){.head = {.software = software, .ncqs = !software, .cqs = {&cq}},
                          .sizes = software ? NULL : sizes, .kind = kind, .max_width = KEEL_GROUP, .max_size = SIZE};
  region.addr = (uintptr_t)buffer;
  for (int i = 0; i < KEEL_CREDITS; i++) add_free(&net.head, &messages[i].r);
  for (int i = 0; i < KEEL_CREDITS + KEEL_GROUP; i++) sizes[i] = SIZE;
  trial = (struct trial){.head = &net.head, .submit = submit_groups, .inspect = inspect_net, .post = post_message, .test = test_message};
}

// One-sided, over verbs.

static struct keel_rma rma;
static struct keel_lane lanes[LANES];
static struct keel_remote remotes[LANES] = {{.size = SIZE}, {.size = SIZE}};
static struct keel_window window = {.size = SIZE, .remotes = remotes};

static void submit_lanes(void) {
  const uint64_t one_operation = 1 << 2;
  for (struct keel_lane *lane; (lane = rma.listed); lane->listed = 0) {
    __atomic_store_n(&rma.listed, lane->link, __ATOMIC_RELAXED);
    for (; lane->waiting; lane->waiting = (struct keel_op *)lane->waiting->r.next)
      complete((uint64_t)(lane - lanes) << 32 | one_operation | KEEL_ID_LANE);
  }
}

static void inspect_lanes(void) {
  keel_rma_poll(&rma);
  for (int i = 0; i < LANES; i++)
    for (const struct keel_op *op = lanes[i].oldest; op; op = (const struct keel_op *)op->r.next) REQUIRE(op->t.size == SIZE);
}

static void *post_put(unsigned n) {
  struct keel_op *request;
  struct keel_transfer transfer = {.local = {&window, 0}, .remote = {&window, 0}, .size = SIZE};
  bool hinted = n % 5;
  REQUIRE(keel_rma_post(&rma, 0, n % LANES, KEEL_PUT, transfer, KEEL_NO_SIGNAL, hinted, &request) == KEEL_OK);
  return request;
}

static bool test_put(void *request) {
  int done;
  REQUIRE(keel_rma_test(request, &done) == KEEL_OK);
  return done;
}

static void prepare_rma(void) {
  static struct keel_op ops[IN_FLIGHT];
  rma = (struct keel_rma){.head = {.ncqs = 1, .cqs = {&cq}}, .lanes = lanes, .indices = 1, .ranks = LANES};
  for (int i = 0; i < LANES; i++) lanes[i].peer = 1;
  for (int i = 0; i < IN_FLIGHT; i++) add_free(&rma.head, &ops[i].r);
  trial = (struct trial){.head = &rma.head, .submit = submit_lanes, .inspect = inspect_lanes, .post = post_put, .test = test_put};
}

// The race. The count of turns is relaxed, so that it orders nothing.

static unsigned turns;

static void *rival(void *unused) {
  while (!LOAD(trial.over)) {
    keel_lock(trial.head);
    trial.inspect();
    keel_unlock(trial.head);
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
    if (room && (posted == finished || rand() % 2))
      posted += (requests[posted % IN_FLIGHT] = trial.post(posted)) != NULL;
    else
      finished += trial.test(requests[finished % IN_FLIGHT]);
  }
  STORE(trial.over, true);
  pthread_join(thread, NULL);
  REQUIRE(trial.head->taken == trial.head->returned);
  printf("%s: %d operations\n", name, OPERATIONS);
}

int main(void) {
  prepare_net(KEEL_SEND);
  race("sends");
  prepare_net(KEEL_RECEIVE);
  race("receives");
  prepare_rma();
  race("puts");
}
