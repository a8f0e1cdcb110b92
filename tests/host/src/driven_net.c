// A mesh of two-sided connections.
#include "driven.h"

static size_t pair_count(const struct mesh *mesh) { return (size_t)((mesh->ranks - 1) * mesh->links); }

static size_t mesh_listen(struct mesh *mesh, char (*handles)[NCCL_NET_HANDLE_MAXSIZE]) {
  const struct plugin *plugin = mesh->plugin;
  for (size_t i = 0; i < pair_count(mesh); i++)
    CHECK(plugin->net->listen(plugin->ctx, plugin->dev, handles[i], &mesh->listeners[i]));
  return pair_count(mesh);
}

static void mesh_connect(struct mesh *mesh, char (*handles)[NCCL_NET_HANDLE_MAXSIZE]) {
  double start = now_ns();
  pairs_reset(mesh->plugin, mesh->pairs, pair_count(mesh));
  while (!pairs_advance(mesh->plugin, mesh->pairs, pair_count(mesh), handles, mesh->listeners)) doze(start);
  for (size_t i = 0; i < pair_count(mesh); i++) pair_register(&mesh->pairs[i], mesh->slot_size);
}

static struct message outgoing(const struct mesh *mesh, size_t pair, uint64_t step) {
  int others_before = (int)pair / mesh->links, peer = others_before + (others_before >= mesh->id);
  return (struct message){mesh->id, peer, (int)pair % mesh->links, step};
}

static struct message incoming(const struct mesh *mesh, size_t pair, uint64_t step) {
  struct message out = outgoing(mesh, pair, step);
  return (struct message){out.receiver, out.sender, out.link, step};
}

// Tells whether anything moved.
static bool pass(struct mesh *mesh, size_t pair, uint64_t end) {
  struct channel *send = &mesh->pairs[pair].send, *recv = &mesh->pairs[pair].recv;
  uint64_t step = recv->done;
  bool moved = channel_pass(recv, end, 0);
  if (recv->done > step) message_check(mesh, incoming(mesh, pair, step), channel_slot(recv, step), (size_t)recv->size);
  return channel_pass(send, end, message_size(mesh, outgoing(mesh, pair, send->posted))) || moved;
}

static void mesh_round(struct mesh *mesh) {
  uint64_t begin = mesh->rounds * STEPS, end = begin + STEPS;
  for (size_t i = 0; i < pair_count(mesh); i++)
    for (uint64_t step = begin; step < end; step++)
      message_write(mesh, outgoing(mesh, i, step), channel_slot(&mesh->pairs[i].send, step));
  for (double last_moved = now_ns();; doze(last_moved)) {
    bool finished = true;
    for (size_t i = 0; i < pair_count(mesh); i++) {
      while (pass(mesh, i, end)) last_moved = now_ns();
      finished &= mesh->pairs[i].send.done == end && mesh->pairs[i].recv.done == end;
    }
    if (finished) return;
  }
}

static void mesh_close(struct mesh *mesh) {
  for (size_t i = 0; i < pair_count(mesh); i++) pair_close(&mesh->pairs[i]);
}

const struct mesh_kind two_sided_mesh = {mesh_listen, mesh_connect, mesh_round, mesh_close};
