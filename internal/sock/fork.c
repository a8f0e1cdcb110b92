#include "fork.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

// The inode of each socket, by descriptor. Closing needs no bookkeeping: a
// descriptor that the host has since reused names another inode.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ino_t *inodes;
static int known;

static void before_fork(void) { pthread_mutex_lock(&lock); }
static void in_parent(void) { pthread_mutex_unlock(&lock); }

static void in_child(void) {
  int null = open("/dev/null", O_RDWR | O_CLOEXEC);
  for (int fd = 0; fd < known; fd++) {
    struct stat now;
    if (!inodes[fd] || fstat(fd, &now) || !S_ISSOCK(now.st_mode) || now.st_ino != inodes[fd]) continue;
    if (null < 0 || dup3(null, fd, O_CLOEXEC) < 0) close(fd);
  }
  if (null >= 0) close(null);
  pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(before_fork, in_parent, in_child); }

static int remember(int fd) {
  struct stat now;
  if (fstat(fd, &now)) return -errno;
  if (fd >= known) {
    int room = 2 * fd + 64;
    ino_t *grown = realloc(inodes, (size_t)room * sizeof *grown);
    if (!grown) return -ENOMEM;
    memset(grown + known, 0, (size_t)(room - known) * sizeof *grown);
    inodes = grown;
    known = room;
  }
  inodes[fd] = now.st_ino;
  return fd;
}

int keel_sock_obtain(enum keel_sock_origin how, int arg) {
  const int flags = SOCK_NONBLOCK | SOCK_CLOEXEC, past_stdio = 3;
  pthread_mutex_lock(&lock);
  int fd = how == KEEL_SOCK_CREATE   ? socket(arg, SOCK_STREAM | flags, 0)
           : how == KEEL_SOCK_ACCEPT ? accept4(arg, NULL, NULL, flags)
                                     : fcntl(arg, F_DUPFD_CLOEXEC, past_stdio);
  // A host that closed stderr may still write to it, and must not write to a peer.
  int moved = fd >= 0 && fd < past_stdio ? fcntl(fd, F_DUPFD_CLOEXEC, past_stdio) : fd;
  int result = moved < 0 ? -errno : remember(moved);
  if (moved != fd) close(fd);
  if (moved >= 0 && result < 0) close(moved);
  pthread_mutex_unlock(&lock);
  return result;
}
