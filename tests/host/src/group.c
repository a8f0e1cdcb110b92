#include <pthread.h>
#include <sched.h>

#include "host.h"

void group_listen(struct group *group, const struct plugin *plugin, char handle[NCCL_NET_HANDLE_MAXSIZE]) {
  // NCCL holds a lock while it initialises a table.
  static pthread_mutex_t loader = PTHREAD_MUTEX_INITIALIZER;
  const ncclRma_v16_t *rma = plugin->rma;
  REQUIRE(rma, "%s has no RMA table", plugin->net->name);
  *group = (struct group){.rma = rma};
  pthread_mutex_lock(&loader);
  CHECK(rma->init(&group->ctx, 1, host_logger));
  pthread_mutex_unlock(&loader);
  CHECK(rma->listen(group->ctx, plugin->dev, handle, &group->listener));
}

void group_connect(struct group *group, char (*all)[NCCL_NET_HANDLE_MAXSIZE], int ranks, int id, int contexts) {
  const ncclRma_v16_t *rma = group->rma;
  void *handles[ranks];
  for (int peer = 0; peer < ranks; peer++) handles[peer] = all[peer];
  CHECK(rma->connect(group->ctx, handles, ranks, id, group->listener, &group->coll));
  CHECK(rma->closeListen(group->listener));
  ncclRmaConfig_v16_t config = {.nContexts = contexts, .trafficClass = NCCL_NET_TRAFFIC_CLASS_UNDEF, .rankStride = 1};
  CHECK(rma->createContext(group->coll, &config, &group->context));
}

void group_open(struct group *group, const struct plugin *plugin, const struct rank *rank, int contexts) {
  char mine[NCCL_NET_HANDLE_MAXSIZE] = {0}, all[rank->count][NCCL_NET_HANDLE_MAXSIZE];
  group_listen(group, plugin, mine);
  rank_allgather(rank, mine, all, sizeof mine);
  group_connect(group, all, rank->count, rank->id, contexts);
}

void group_register(struct group *group, size_t data_size, size_t signals) {
  group->data = map_pages(group->data_size = data_size);
  group->signals = map_pages(group->signal_size = signals * sizeof *group->signals);
  CHECK(group->rma->regMrSym(group->coll, group->data, data_size, NCCL_PTR_HOST, 0, &group->data_handle));
  CHECK(group->rma->regMrSym(group->coll, group->signals, group->signal_size, NCCL_PTR_HOST, NCCL_NET_MR_FLAG_FORCE_SO,
                             &group->signal_handle));
}

void group_wait(const struct group *group, void **requests, size_t count) {
  for (size_t left = count;; sched_yield()) {
    if (group->rma->rmaProgress) CHECK(group->rma->rmaProgress(group->context));
    for (size_t i = 0; i < count; i++) {
      int done = 0;
      if (requests[i]) CHECK(group->rma->test(group->coll, requests[i], &done));
      if (done) requests[i] = NULL, left--;
    }
    if (left == 0) return;
  }
}

void group_close(struct group *group) {
  CHECK(group->rma->destroyContext(group->context));
  if (group->data) {
    CHECK(group->rma->deregMrSym(group->coll, group->data_handle));
    CHECK(group->rma->deregMrSym(group->coll, group->signal_handle));
    unmap_pages(group->data, group->data_size);
    unmap_pages(group->signals, group->signal_size);
  }
  CHECK(group->rma->closeColl(group->coll));
  CHECK(group->rma->finalize(group->ctx));
}
