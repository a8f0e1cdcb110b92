// A mesh that is a one-sided group. Each message is a put with a signal, and is checked as soon as
// its signal shows. The window holds STEPS slots for each peer to send from, then as many to receive in.
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include "driven.h"

static size_t slot_offset(const struct mesh *mesh, bool incoming, int peer, uint64_t step) {
  return ((size_t)(incoming * mesh->ranks + peer) * STEPS + step % STEPS) * mesh->slot_size;
}

static size_t mesh_listen(struct mesh *mesh, char (*handles)[NCCL_NET_HANDLE_MAXSIZE]) {
  group_listen(&mesh->group, mesh->plugin, handles[0]);
  return 1;
}

static void rest(int signal) {
  (void)signal;
  sleep_ms(20);
}

// The built-in spins in its collective calls until the peers come. This makes the calling thread
// rest after each millisecond of CPU, until the timer is deleted.
static timer_t curb_spinning(void) {
  sigaction(SIGVTALRM, &(struct sigaction){.sa_handler = rest, .sa_flags = SA_RESTART}, NULL);
  struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGVTALRM, ._sigev_un._tid = gettid()};
  const struct timespec period = {.tv_nsec = 1000000};
  timer_t timer;
  REQUIRE(!timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer), "cannot create a timer");
  timer_settime(timer, 0, &(struct itimerspec){period, period}, NULL);
  return timer;
}

static void mesh_connect(struct mesh *mesh, char (*handles)[NCCL_NET_HANDLE_MAXSIZE]) {
  bool builtin = !mesh->plugin->library;
  timer_t timer = builtin ? curb_spinning() : NULL;
  group_connect(&mesh->group, handles, mesh->ranks, mesh->id, 1);
  group_register(&mesh->group, slot_offset(mesh, true, mesh->ranks, 0), (size_t)mesh->ranks);
  if (builtin) timer_delete(timer);
}

static void *put(const struct mesh *mesh, int peer, uint64_t step) {
  const struct group *g = &mesh->group;
  struct message message = {mesh->id, peer, 0, step};
  size_t from = slot_offset(mesh, false, peer, step), to = slot_offset(mesh, true, mesh->id, step);
  message_write(mesh, message, g->data + from);
  void *request = NULL;
  CHECK(g->rma->iputSignal(g->context, 0, from, g->data_handle, message_size(mesh, message), to, g->data_handle,
                           (uint32_t)peer, (size_t)mesh->id * sizeof *g->signals, g->signal_handle, 1,
                           NCCL_NET_SIGNAL_OP_INC, true, ncclRmaOptFlagsDefault, &request));
  return request;
}

// The steps of a round that are through, in each direction.
struct progress {
  void *requests[STEPS];
  uint64_t sent, checked;
};

// Tells whether anything moved.
static bool pass(const struct mesh *mesh, int peer, struct progress *p) {
  const struct group *g = &mesh->group;
  int done = 0;
  if (p->sent < STEPS) CHECK(g->rma->test(g->coll, p->requests[p->sent], &done));
  p->sent += done != 0;
  uint64_t step = mesh->rounds * STEPS + p->checked;
  if (__atomic_load_n(&g->signals[peer], __ATOMIC_ACQUIRE) == step) return done;
  // A signal too many is taken for the next message, and fails its check.
  struct message message = {peer, mesh->id, 0, step};
  message_check(mesh, message, g->data + slot_offset(mesh, true, peer, step), message_size(mesh, message));
  p->checked++;
  return true;
}

static void mesh_round(struct mesh *mesh) {
  const struct group *g = &mesh->group;
  struct progress peers[MAX_HANDLES] = {0};
  for (int peer = 0; peer < mesh->ranks; peer++)
    for (uint64_t i = 0; peer != mesh->id && i < STEPS; i++)
      peers[peer].requests[i] = put(mesh, peer, mesh->rounds * STEPS + i);
  for (double last_moved = now_ns();; doze(last_moved)) {
    if (g->rma->rmaProgress) CHECK(g->rma->rmaProgress(g->context));
    bool finished = true, failed = false;
    for (int peer = 0; peer < mesh->ranks; peer++) {
      if (peer == mesh->id) continue;
      while (pass(mesh, peer, &peers[peer])) last_moved = now_ns();
      finished &= peers[peer].sent == STEPS && peers[peer].checked == STEPS;
    }
    if (finished) return;
    if (g->rma->queryLastError) CHECK(g->rma->queryLastError(g->context, &failed));
    REQUIRE(!failed, "rank %d's context has failed", mesh->id);
  }
}

static void mesh_close(struct mesh *mesh) { group_close(&mesh->group); }

const struct mesh_kind one_sided_mesh = {mesh_listen, mesh_connect, mesh_round, mesh_close};
