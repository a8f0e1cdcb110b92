// Requests that wait: for their delay, for a receive, for a path, or for their retries to end.
// Whatever changes their prospects runs the engine, and a thread runs it when a time is due.
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "nic.h"

enum { SECOND = 1000000000, RNR_FOREVER = 7, RNR_PAUSE = 640000, FINISHED = 0 };

uint64_t mode_seed;
static uint64_t max_delay = 100000, retry_delay = 50000000;
static struct qp *busy;
static _Alignas(CACHE_LINES) _Atomic uint64_t next_due = NEVER;
static atomic_uint alarms;

uint64_t now_ns(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return (uint64_t)t.tv_sec * SECOND + t.tv_nsec;
}

uint64_t scramble(uint64_t x) {
  for (int round = 0; round < 3; round++) x = (x ^ x >> 31) * 0xd6e8feb86659fd93;
  return x;
}

static uint64_t draw(struct qp *qp) { return scramble(++qp->random + mode_seed * 0x9e3779b97f4a7c15); }

// Half of the delays are 0, so that bursts occur as well as gaps.
uint64_t draw_delay(struct qp *qp) {
  uint64_t x = draw(qp);
  return x >> 63 ? 0 : (x >> 16) % (max_delay + 1);
}

// Ends the oldest request.
static uint64_t finish(struct shard *shard, struct qp *qp, enum ibv_wc_status status) {
  struct work *work = qp->first;
  qp->first = work->next;
  finish_send(shard, qp, &work->wr, work->upto, status);
  free(work);
  if (status != IBV_WC_SUCCESS) halt(shard, qp);
  return FINISHED;
}

static uint64_t retry(struct shard *shard, struct qp *qp, uint64_t now, uint64_t patience, enum ibv_wc_status status) {
  struct work *work = qp->first;
  uint64_t deadline = patience == NEVER ? NEVER : now + patience;
  if (!work->deadline || deadline < work->deadline) work->deadline = deadline;
  return now < work->deadline ? work->deadline : finish(shard, qp, status);
}

// A responder that refuses a request stops too.
static uint64_t reject(struct shard *shard, struct qp *qp, struct qp *peer, struct outcome outcome) {
  const struct ibv_send_wr *wr = &qp->first->wr;
  bool send = wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_SEND_WITH_IMM;
  if (outcome.rule)
    violation(outcome.rule, "QP %u to QP %u: opcode %d with %u bytes at %#lx, rkey %#x, failed with status %d", qp->ibv.qp_num,
              peer->ibv.qp_num, wr->opcode, length_of(wr), wr->wr.rdma.remote_addr,
              is_atomic(wr) ? wr->wr.atomic.rkey : wr->wr.rdma.rkey, outcome.status);
  finish(shard, qp, outcome.status);
  if (outcome.status == IBV_WC_LOC_LEN_ERR || outcome.status == IBV_WC_LOC_PROT_ERR) return FINISHED;
  if (send && peer->receives_used != peer->receives) {
    fail_receive(shard, peer, outcome.status == IBV_WC_REM_OP_ERR ? IBV_WC_LOC_PROT_ERR : IBV_WC_LOC_LEN_ERR);
  } else {
    enum ibv_event_type type = outcome.status == IBV_WC_REM_ACCESS_ERR ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR;
    raise_event(CONTEXT(peer->ibv.context), (struct ibv_async_event){.element.qp = &peer->ibv, .event_type = type});
  }
  halt(shard, peer);
  return FINISHED;
}

static void cut(struct shard *shard, struct qp *qp, struct qp *peer, bool open, const struct simnic_wr_fault *fault) {
  struct work *work = qp->first;
  if (fault->loss == SIMNIC_ACK_LOST && open) work->delivered = execute(shard, qp, peer, &work->wr).status == IBV_WC_SUCCESS;
  const struct qp *end = fault->at_target && peer ? peer : qp;
  flip_port(end->device, end->attr.port_num, fault->port_down ? SIMNIC_PORT_DOWN : SIMNIC_BLACKHOLE, true);
}

static uint64_t ack_timeout(const struct qp *qp) {
  if (qp->device->is.ignores_timeout) return retry_delay / (qp->attr.retry_cnt + 1);
  return qp->attr.timeout ? 4096ull << qp->attr.timeout : NEVER;
}

// Loses the last packet of the oldest request, once.
static uint64_t lose(struct shard *shard, struct qp *qp, uint64_t now) {
  struct work *work = qp->first;
  if (work->losses++ == qp->attr.retry_cnt) return finish(shard, qp, IBV_WC_RETRY_EXC_ERR);
  work->lost = true;
  work->due = ack_timeout(qp) == NEVER ? NEVER : now + ack_timeout(qp);
  return FINISHED;
}

static uint64_t go_unanswered(struct shard *shard, struct qp *qp, enum path path, uint64_t now) {
  uint64_t patience = ack_timeout(qp);
  if (patience != NEVER) patience = path == PATH_EARLY ? patience * (qp->attr.retry_cnt + 1) : retry_delay;
  return retry(shard, qp, now, patience, IBV_WC_RETRY_EXC_ERR);
}

// Tears every other write, and leaves it half done for long enough that a poller meets it.
static bool tear(struct qp *qp, const struct qp *peer, uint64_t now) {
  struct work *work = qp->first;
  uint64_t x = draw(qp);
  if (!(x >> 63) || !land_early(qp, peer, &work->wr, x)) return false;
  work->tear = x;
  work->due = now + max_delay / 2;
  return true;
}

// Advances the oldest request. Returns FINISHED if there may be more to do now, or else when to look again.
static uint64_t step(struct shard *shard, struct qp *qp, uint64_t now) {
  struct work *work = qp->first;
  if (qp->attr.qp_state == IBV_QPS_ERR) return finish(shard, qp, IBV_WC_WR_FLUSH_ERR);
  if (work->lost && work->next) work->due = 0;
  if (now < work->due) return work->due;
  work->lost = false;
  if (work->acknowledged) return finish(shard, qp, IBV_WC_SUCCESS);
  struct qp *peer;
  enum path path = find_path(qp, &peer);
  if (path == PATH_HELD) {
    work->deadline = 0;
    return NEVER;
  }
  if (!work->counted) {
    work->counted = true;
    struct simnic_wr_fault fault = {0};
    if (wr_fault(qp->device, length_of(&work->wr), &fault)) {
      if (fault.loss == SIMNIC_NO_LOSS) return finish(shard, qp, fault.status);
      if (fault.loss == SIMNIC_PACKET_LOST) return lose(shard, qp, now);
      cut(shard, qp, peer, path == PATH_OPEN, &fault);
      return FINISHED;
    }
  }
  if (path != PATH_OPEN) return go_unanswered(shard, qp, path, now);
  if (impaired(qp, peer)) {
    enum crossing crossing = cross(qp, peer, &work->wr);
    if (crossing == ANSWER_LOST && !work->delivered && !fetches(&work->wr))
      work->delivered = execute(shard, qp, peer, &work->wr).status == IBV_WC_SUCCESS;
    if (crossing != CROSSES) return go_unanswered(shard, qp, PATH_DEAD, now);
    if (pace(qp, peer, work, now)) return FINISHED;
    if (!work->tear && loses_packet(qp, peer, draw(qp))) return lose(shard, qp, now);
  }
  if (mode_seed && !work->delivered && !work->tear && tear(qp, peer, now)) return FINISHED;
  // A responder knows a request that it has seen before, and only acknowledges it again.
  struct outcome outcome = work->delivered ? (struct outcome){0} : execute(shard, qp, peer, &work->wr);
  if (outcome.status == IBV_WC_RNR_RETRY_EXC_ERR) {
    if (qp->attr.rnr_retry != RNR_FOREVER) return retry(shard, qp, now, qp->attr.rnr_retry * RNR_PAUSE, outcome.status);
    work->deadline = 0;
    return NEVER;
  }
  if (outcome.status != IBV_WC_SUCCESS) return reject(shard, qp, peer, outcome);
  work->acknowledged = true;
  if (mode_seed && work->wr.send_flags & IBV_SEND_SIGNALED) work->due = now + draw_delay(qp) / 4;
  return FINISHED;
}

static void *keep_time(void *unused) {
  (void)unused;
  prctl(PR_SET_NAME, "simnic");
  for (;;) {
    unsigned seen = alarms;
    help_engine();
    uint64_t due = next_due;
    struct timespec until = {due / SECOND, due % SECOND};
    syscall(SYS_futex, &alarms, FUTEX_WAIT_BITSET_PRIVATE, seen, due == NEVER ? NULL : &until, NULL, FUTEX_BITSET_MATCH_ANY);
  }
  return NULL;
}

static void start_thread(void) {
  sigset_t all, before;
  sigfillset(&all);
  sigdelset(&all, SIGSEGV);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  // A test may have left the process less address space than a default stack takes.
  pthread_attr_t small;
  pthread_attr_init(&small);
  pthread_attr_setstacksize(&small, 1 << 20);
  pthread_t thread;
  if (pthread_create(&thread, &small, keep_time, NULL)) abort();
  pthread_attr_destroy(&small);
  pthread_detach(thread);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void set_alarm(uint64_t due) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (atomic_exchange(&next_due, due) <= due) return;
  pthread_once(&once, start_thread);
  alarms++;
  syscall(SYS_futex, &alarms, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

// Pollers see each completion as it is made. So held traffic drains oldest first, as a switch's queue does.
static void enqueue(struct qp *qp) {
  struct qp **link = &busy;
  while (*link) link = &(*link)->next_busy;
  *link = qp;
  qp->next_busy = NULL;
  qp->busy = true;
}

void run_engine(struct shard *shard, struct qp *fresh) {
  if (fresh && fresh->first && !fresh->busy) enqueue(fresh);
  uint64_t now = busy ? now_ns() : 0, soonest = NEVER;
  // One request can end the path of another, so the last pass is one in which nothing happened.
  for (bool moved = true; moved;) {
    moved = false;
    soonest = NEVER;
    for (struct qp **link = &busy, *qp; (qp = *link);) {
      uint64_t when = FINISHED;
      while (qp->first && (when = step(shard, qp, now)) == FINISHED) moved = true;
      if (qp->first) {
        if (when < soonest) soonest = when;
        link = &qp->next_busy;
      } else {
        qp->busy = false;
        *link = qp->next_busy;
      }
    }
  }
  set_alarm(soonest);
}

void forget_busy(struct qp *qp) {
  if (!qp->busy) return;
  struct qp **link = &busy;
  while (*link != qp) link = &(*link)->next_busy;
  *link = qp->next_busy;
  qp->busy = false;
}

__attribute__((noinline)) static void run_if_due(void) {
  if (now_ns() < next_due) return;
  EXCLUSIVE;
  run_engine(shard, NULL);
}

// Pollers call this too: on few cores they would keep the thread from running.
void help_engine(void) {
  if (PEEK(next_due) != NEVER) run_if_due();
}

void simnic_set_mode(uint64_t seed, uint64_t max_delay_ns) {
  EXCLUSIVE;
  mode_seed = seed;
  max_delay = max_delay_ns;
}

uint64_t simnic_seed(void) {
  EXCLUSIVE;
  return mode_seed;
}

void simnic_set_retry_delay(uint64_t ns) {
  EXCLUSIVE;
  retry_delay = ns;
}

__attribute__((constructor)) static void read_seed(void) {
  const char *seed = getenv("SIMNIC_SEED");
  if (seed) mode_seed = strtoull(seed, NULL, 0);
}
