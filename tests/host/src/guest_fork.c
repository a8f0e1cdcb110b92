// fork, as a data loader does it: in the middle of traffic, with no exec.
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "host.h"

#define REFUSED(call) REQUIRE((call) != ncclSuccess, "a forked child's %s succeeded", #call)

// Go's threads are missing here, so a call that reached Go could hang.
static void be_child(struct plugin *plugin, struct pair *pair, const struct group *g, const char *heap) {
  alarm(10);
  const ncclNet_v12_t *net = plugin->net;
  struct channel *send = &pair->send, *recv = &pair->recv;
  char handle[NCCL_NET_HANDLE_MAXSIZE] = {0};
  void *out = NULL, *data = recv->buffer;
  int number = 0;
  REQUIRE(strcmp(heap, "intact") == 0, "the child's heap is damaged");
  REFUSED(net->isend(send->comm, send->buffer, 1, 0, send->mhandle, NULL, &out));
  REFUSED(net->irecv(recv->comm, 1, &data, &recv->slot_size, &number, &recv->mhandle, NULL, &out));
  REFUSED(net->test(recv->requests[0], &number, NULL));
  REFUSED(net->regMr(send->comm, handle, sizeof handle, NCCL_PTR_HOST, &out));
  REFUSED(net->listen(plugin->ctx, plugin->dev, handle, &out));
  REFUSED(net->connect(plugin->ctx, plugin->dev, handle, &out, NULL));
  REFUSED(net->getProperties(plugin->dev, &plugin->props));
  REFUSED(g->rma->iput(g->context, 0, 0, g->data_handle, 8, 8, g->data_handle, 0, 0, &out));
  REFUSED(g->rma->regMrSym(g->coll, handle, sizeof handle, NCCL_PTR_HOST, 0, &out));
  REFUSED(g->rma->init(&out, 2, host_logger));
  // Whatever clean-up returns, it must not reach the parent's connections.
  net->deregMr(send->comm, send->mhandle);
  net->closeSend(send->comm);
  net->closeRecv(recv->comm);
  g->rma->closeColl(g->coll);
  net->finalize(plugin->ctx);
  REFUSED(plugin_try_init(plugin, host_logger));
  exit(0);
}

static void fork_repeatedly(const struct rank *rank) {
  struct plugin plugin;
  struct group group;
  plugin_open(&plugin);
  group_open(&group, &plugin, rank, 1);
  group_register(&group, 64, 1);
  struct pair *waiting = pairs_open(&plugin, 1, 64);
  while (!channel_post(&waiting->recv, 0)) continue;
  char *heap = strdup("intact");
  struct background *traffic = background_start(&plugin);
  for (int i = 0; i < 10; i++) {
    int status;
    pid_t child = fork();
    if (child == 0) be_child(&plugin, waiting, &group, heap);
    REQUIRE(child > 0 && waitpid(child, &status, 0) == child, "cannot fork");
    REQUIRE(status == 0, "a forked child ended with status %#x", status);
    background_await(traffic);
  }
  background_stop(traffic);
  pair_verify(waiting, 2 * STEPS);
  free(heap);
  pairs_close(waiting, 1);
  group_close(&group);
  plugin_close(&plugin);
}

void guest_fork(void) { run_threads(1, fork_repeatedly, NULL); }

// Rank 1 dies without a word and leaves a child, who lives until rank 0 has seen the error.
static void leave_orphan(const struct rank *rank) {
  const int *lifeline = rank->arg;
  struct plugin plugin;
  struct pair pair;
  plugin_open(&plugin);
  pair_join_ring(&plugin, rank, &pair, 64);
  while (!channel_post(&pair.recv, 0)) continue;
  if (rank->id == 1 && fork() == 0) {
    close(lifeline[1]);
    _exit((int)read(lifeline[0], &(char){0}, 1));
  }
  rank_barrier(rank);
  if (rank->id == 1) _exit(0);

  double start = now_ns();
  ncclResult_t result;
  for (int done; !(result = plugin.net->test(pair.recv.requests[0], &done, NULL)); sleep_ms(1))
    REQUIRE(!done && now_ns() < start + 10e9, "the peer's death went unnoticed");
  REQUIRE(result == ncclRemoteError, "the peer's death gave %d", result);
  pair_close(&pair);
  plugin_close(&plugin);
}

void guest_orphan(void) {
  int lifeline[2];
  REQUIRE(!pipe(lifeline), "cannot make a pipe");
  run_processes(2, leave_orphan, lifeline);
}
