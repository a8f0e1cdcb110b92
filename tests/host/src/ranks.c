#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "host.h"

enum { MAX_RANKS = 256 };

struct board {
  pthread_barrier_t barrier;
  void (*body)(const struct rank *);
  char slots[MAX_RANKS][NCCL_NET_HANDLE_MAXSIZE];
};

static struct board *board_open(int count, void (*body)(const struct rank *)) {
  REQUIRE(count >= 1 && count <= MAX_RANKS, "%d ranks: from 1 to %d are possible", count, MAX_RANKS);
  struct board *board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  REQUIRE(board != MAP_FAILED, "mmap: %s", strerror(errno));
  pthread_barrierattr_t shared;
  pthread_barrierattr_init(&shared);
  pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&board->barrier, &shared, (unsigned)count);
  board->body = body;
  return board;
}

void run_processes(int count, void (*body)(const struct rank *), void *arg) {
  struct board *board = board_open(count, body);
  pid_t parent = getpid();
  fflush(stdout);
  for (int id = 0; id < count; id++) {
    pid_t child = fork();
    REQUIRE(child >= 0, "fork: %s", strerror(errno));
    if (child) continue;
    // This is what ends the other ranks when one fails.
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    REQUIRE(getppid() == parent, "the launcher is gone");
    body(&(struct rank){id, count, board, arg});
    exit(0);
  }
  for (int status; count > 0; count--) {
    REQUIRE(wait(&status) > 0, "wait: %s", strerror(errno));
    REQUIRE(!WIFSIGNALED(status), "a rank ended with: %s", strsignal(WTERMSIG(status)));
    REQUIRE(status == 0, "a rank failed");
  }
  unmap_pages(board, sizeof *board);
}

static void *thread_main(void *arg) {
  const struct rank *rank = arg;
  rank->board->body(rank);
  return NULL;
}

void run_threads(int count, void (*body)(const struct rank *), void *arg) {
  struct board *board = board_open(count, body);
  struct rank ranks[count];
  pthread_t threads[count];
  for (int id = 0; id < count; id++) {
    ranks[id] = (struct rank){id, count, board, arg};
    REQUIRE(!pthread_create(&threads[id], NULL, thread_main, &ranks[id]), "cannot start thread %d", id);
  }
  for (int id = 0; id < count; id++) pthread_join(threads[id], NULL);
  unmap_pages(board, sizeof *board);
}

void rank_barrier(const struct rank *rank) { pthread_barrier_wait(&rank->board->barrier); }

void rank_allgather(const struct rank *rank, const void *mine, void *all, size_t size) {
  memcpy(rank->board->slots[rank->id], mine, size);
  rank_barrier(rank);
  for (int id = 0; id < rank->count; id++) memcpy((char *)all + id * size, rank->board->slots[id], size);
  rank_barrier(rank);
}

double rank_sum(const struct rank *rank, double mine) {
  double all[rank->count], sum = 0;
  rank_allgather(rank, &mine, all, sizeof mine);
  for (int id = 0; id < rank->count; id++) sum += all[id];
  return sum;
}
