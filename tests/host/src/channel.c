#include <inttypes.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "host.h"

bool channel_post(struct channel *c, size_t size) {
  void *data = channel_slot(c, c->posted), **request = &c->requests[c->posted % STEPS], *profiled = NULL;
  if (c->sends)
    CHECK(c->net->isend(c->comm, data, size, c->tag, c->mhandle, profiled, request));
  else
    CHECK(c->net->irecv(c->comm, 1, &data, &c->slot_size, &c->tag, &c->mhandle, &profiled, request));
  c->posted += *request != NULL;
  return *request;
}

bool channel_reap(struct channel *c) {
  if (c->done == c->posted) return false;
  void **request = &c->requests[c->done % STEPS];
  int done;
  CHECK(c->net->test(*request, &done, &c->size));
  if (!done) return false;
  *request = NULL;
  c->done++;
  return true;
}

bool channel_pass(struct channel *c, uint64_t ready, size_t size) {
  return (c->posted < ready && channel_has_room(c) && channel_post(c, size)) || channel_reap(c);
}

// This is also NCCL's order in an abort, when steps are still in flight.
void channel_close(struct channel *c) {
  if (c->buffer) {
    CHECK(c->net->deregMr(c->comm, c->mhandle));
    unmap_pages(c->buffer, STEPS * c->slot_size);
  }
  CHECK(c->sends ? c->net->closeSend(c->comm) : c->net->closeRecv(c->comm));
}

static void channel_register(struct channel *c, size_t slot_size) {
  c->slot_size = slot_size;
  c->buffer = map_pages(STEPS * slot_size);
  CHECK(c->net->regMr(c->comm, c->buffer, STEPS * slot_size, NCCL_PTR_HOST, &c->mhandle));
}

void pair_register(struct pair *pair, size_t slot_size) {
  channel_register(&pair->send, slot_size);
  channel_register(&pair->recv, slot_size);
}

void pair_close(struct pair *pair) {
  channel_close(&pair->send);
  channel_close(&pair->recv);
}

void pairs_reset(const struct plugin *plugin, struct pair *pairs, size_t count) {
  const ncclNet_v12_t *net = plugin->net;
  for (size_t i = 0; i < count; i++)
    pairs[i] = (struct pair){{.net = net, .sends = true, .depth = STEPS}, {.net = net, .depth = STEPS}};
}

bool pairs_advance(const struct plugin *plugin, struct pair *pairs, size_t count,
                   char (*handles)[NCCL_NET_HANDLE_MAXSIZE], void **listeners) {
  const ncclNet_v12_t *net = plugin->net;
  bool complete = true;
  for (size_t i = 0; i < count; i++) {
    ncclNetDeviceHandle_v12_t *offload = NULL;
    void **send = &pairs[i].send.comm, **recv = &pairs[i].recv.comm;
    if (!*send) CHECK(net->connect(plugin->ctx, plugin->dev, handles[i], send, &offload));
    if (!*recv) {
      CHECK(net->accept(listeners[i], recv, &offload));
      if (*recv) CHECK(net->closeListen(listeners[i]));
    }
    complete &= *send && *recv;
  }
  return complete;
}

void pairs_establish(const struct plugin *plugin, struct pair *pairs, size_t count,
                     char (*handles)[NCCL_NET_HANDLE_MAXSIZE], void **listeners) {
  pairs_reset(plugin, pairs, count);
  while (!pairs_advance(plugin, pairs, count, handles, listeners)) sched_yield();
}

struct pair *pairs_open(const struct plugin *plugin, size_t count, size_t slot_size) {
  struct pair *pairs = map_pages(count * sizeof *pairs);
  char handles[count][NCCL_NET_HANDLE_MAXSIZE];
  void *listeners[count];
  memset(handles, 0, sizeof handles);
  for (size_t i = 0; i < count; i++) CHECK(plugin->net->listen(plugin->ctx, plugin->dev, handles[i], &listeners[i]));
  pairs_establish(plugin, pairs, count, handles, listeners);
  for (size_t i = 0; slot_size && i < count; i++) pair_register(&pairs[i], slot_size);
  return pairs;
}

void pairs_close(struct pair *pairs, size_t count) {
  for (size_t i = 0; i < count; i++) pair_close(&pairs[i]);
  unmap_pages(pairs, count * sizeof *pairs);
}

void pair_join_ring(const struct plugin *plugin, const struct rank *rank, struct pair *pair, size_t slot_size) {
  char mine[NCCL_NET_HANDLE_MAXSIZE] = {0}, all[rank->count][NCCL_NET_HANDLE_MAXSIZE];
  void *listener;
  CHECK(plugin->net->listen(plugin->ctx, plugin->dev, mine, &listener));
  rank_allgather(rank, mine, all, sizeof mine);
  pairs_establish(plugin, pair, 1, &all[(rank->id + 1) % rank->count], &listener);
  pair_register(pair, slot_size);
}

void pair_transfer(struct pair *pair, uint64_t steps, size_t size) {
  uint64_t ready = pair->send.done + steps;
  while (pair->send.done < ready || pair->recv.done < ready) {
    channel_pass(&pair->recv, ready, size);
    channel_pass(&pair->send, ready, size);
  }
}

void pair_verify(struct pair *pair, uint64_t steps) {
  size_t size = pair->send.slot_size;
  for (; steps > 0; steps--) {
    uint64_t step = pair->send.done;
    char *sent = memset(channel_slot(&pair->send, step), (int)(step % 251) + 1, size);
    pair_transfer(pair, 1, size);
    REQUIRE((size_t)pair->recv.size == size && memcmp(sent, channel_slot(&pair->recv, step), size) == 0,
            "step %" PRIu64 " arrived damaged", step);
  }
}
