// The kernel destroys a process's queue pairs when the last reference to the device's
// file goes. A forked child inherits two kinds: the descriptor, and the mappings of
// doorbells and queues. While it kept either, the queue pairs of its dead parent would go
// on answering, and peers would take the parent for alive. So the child lets go of both.
//
// The child of a threaded process may call only what is safe in a signal handler.
#define _GNU_SOURCE
#include "binding.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

struct device_file {
  struct device_file *next;
  int fd;
  dev_t filesystem;
  ino_t inode;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct device_file *files;

void keel_ibv_keep_from_children(const struct ibv_context *context) {
  if (context->cmd_fd < 0) return;
  struct stat now;
  struct device_file *file;
  // Without the entry, a death behind a forked child is noticed late.
  if (fstat(context->cmd_fd, &now) || !(file = malloc(sizeof *file))) return;
  pthread_mutex_lock(&lock);
  *file = (struct device_file){files, context->cmd_fd, now.st_dev, now.st_ino};
  files = file;
  pthread_mutex_unlock(&lock);
}

void keel_ibv_forget_file(const struct ibv_context *context) {
  pthread_mutex_lock(&lock);
  struct device_file **at = &files;
  while (*at && (*at)->fd != context->cmd_fd) at = &(*at)->next;
  struct device_file *file = *at;
  if (file) *at = file->next;
  pthread_mutex_unlock(&lock);
  free(file);
}

// A line of /proc/self/maps begins "start-end permissions offset major:minor inode ".
enum { START, END, PERMISSIONS, OFFSET, MAJOR, MINOR, INODE, FIELDS };

struct mapping {
  uint64_t fields[FIELDS];
  int field;
};

// Takes the next character, and reports whether it ends a line.
static bool parse(struct mapping *m, char c) {
  if (c == '\n') return true;
  if (m->field == FIELDS) return false;
  if (c == ' ' || c == ':' || (c == '-' && m->field == START)) {
    m->field++;
  } else if (m->field != PERMISSIONS) {
    uint64_t base = m->field == INODE ? 10 : 16, digit = (uint64_t)(c <= '9' ? c - '0' : c - 'a' + 10);
    m->fields[m->field] = m->fields[m->field] * base + digit;
  }
  return false;
}

static bool maps_a_device(const struct mapping *m) {
  for (const struct device_file *file = files; file; file = file->next)
    if (file->inode == m->fields[INODE] && file->filesystem == makedev(m->fields[MAJOR], m->fields[MINOR])) return true;
  return false;
}

// Blank memory takes their place, since another library's clean-up may still touch its own.
static void drop_mappings(void) {
  int maps = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
  if (maps < 0) return;
  struct mapping m = {0};
  char text[4096];
  for (ssize_t n; (n = read(maps, text, sizeof text)) > 0;) {
    for (ssize_t i = 0; i < n; i++) {
      if (!parse(&m, text[i])) continue;
      if (maps_a_device(&m))
        mmap((void *)(uintptr_t)m.fields[START], m.fields[END] - m.fields[START], PROT_READ | PROT_WRITE,
             MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      m = (struct mapping){0};
    }
  }
  close(maps);
}

static void before_fork(void) { pthread_mutex_lock(&lock); }
static void in_parent(void) { pthread_mutex_unlock(&lock); }

static void in_child(void) {
  // Closing comes first, so that there is a descriptor to read the mappings with. A child
  // never uses or closes the devices, so their numbers may be reused.
  for (const struct device_file *file = files; file; file = file->next) close(file->fd);
  if (files) drop_mappings();
  files = NULL;
  pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(before_fork, in_parent, in_child); }
