// Ranks that a test drives step by step, so that it can place faults between and during the steps.
// They sleep between polls, because such a test runs dozens of jobs at once.
#ifndef KEEL_HOST_DRIVEN_H
#define KEEL_HOST_DRIVEN_H

#include "host.h"

enum { MAX_HANDLES = 32, EXIT_WRONG_DATA = 3 };

// A mesh joins one rank to all the others. A job may make several, as NCCL connects on demand.
struct mesh {
  const struct plugin *plugin;
  int id, ranks;
  int serial;       // which of the job's meshes this is
  int links;        // two-sided connections to each peer, in each direction
  size_t slot_size; // of the largest message
  uint64_t rounds;  // finished

  struct pair pairs[MAX_HANDLES]; // by peer, less this rank, and then by link
  void *listeners[MAX_HANDLES];
  struct group group;
};

struct mesh_kind {
  // Returns the number of handles.
  size_t (*listen)(struct mesh *mesh, char (*handles)[NCCL_NET_HANDLE_MAXSIZE]);
  void (*connect)(struct mesh *mesh, char (*handles)[NCCL_NET_HANDLE_MAXSIZE]);
  // Sends STEPS messages on each link, and checks as many.
  void (*round)(struct mesh *mesh);
  void (*close)(struct mesh *mesh);
};

extern const struct mesh_kind two_sided_mesh, one_sided_mesh;

// What a message holds, and its size, follow from which one it is.
struct message {
  int sender, receiver, link;
  uint64_t step;
};

size_t message_size(const struct mesh *mesh, struct message message);
void message_write(const struct mesh *mesh, struct message message, char *to);
// Ends the process with EXIT_WRONG_DATA unless the bytes are the message's.
void message_check(const struct mesh *mesh, struct message message, const char *arrived, size_t size);

// Sleeps between two polls: the longer nothing has moved, the longer.
void doze(double last_moved_ns);

#endif
