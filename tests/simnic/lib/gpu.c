// GPU memory: one file, mapped without access at the device pointer and again for the NIC.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "nic.h"

static struct gpu *allocations;

struct gpu *gpu_at(uint64_t addr) {
  struct gpu *gpu = allocations;
  while (gpu && addr - gpu->is.addr >= gpu->size) gpu = gpu->next;
  return gpu;
}

struct gpu *gpu_of_inode(uint64_t inode, uint64_t addr) {
  struct gpu *gpu = gpu_at(addr);
  if (gpu && gpu->inode == inode) return gpu;
  gpu = allocations;
  while (gpu && gpu->inode != inode) gpu = gpu->next;
  return gpu;
}

void release_gpu(struct gpu *gpu) {
  if (--gpu->references) return;
  if (!gpu->adopted && (void *)gpu->is.addr != MAP_FAILED) munmap((void *)gpu->is.addr, gpu->size);
  if (gpu->is.mirror != MAP_FAILED) munmap(gpu->is.mirror, gpu->size);
  close(gpu->is.fd);
  free(gpu);
}

// Takes over fd, and maps its file for the NIC. It maps the device pointer too, if addr is 0.
static int add_gpu(uint64_t addr, size_t size, int fd, struct simnic_gpu *out) {
  if (fd < 0) return errno;
  struct gpu *gpu = malloc(sizeof *gpu);
  if (!gpu) {
    close(fd);
    return ENOMEM;
  }
  *gpu = (struct gpu){.size = size, .references = 1, .adopted = addr != 0};
  gpu->is = (struct simnic_gpu){
      .addr = addr ? addr : (uint64_t)mmap(NULL, size, PROT_NONE, MAP_SHARED, fd, 0),
      .mirror = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0),
      .fd = fd};
  struct stat file;
  if ((void *)gpu->is.addr == MAP_FAILED || gpu->is.mirror == MAP_FAILED || (!addr && ftruncate(fd, size)) || fstat(fd, &file)) {
    int error = errno;
    release_gpu(gpu);
    return error;
  }
  gpu->inode = file.st_ino;
  *out = gpu->is;
  EXCLUSIVE;
  gpu->next = allocations;
  allocations = gpu;
  return 0;
}

int simnic_gpu_alloc(size_t size, struct simnic_gpu *out) {
  size_t page = sysconf(_SC_PAGESIZE);
  return add_gpu(0, size ? (size + page - 1) / page * page : page, memfd_create("simnic-gpu", MFD_CLOEXEC), out);
}

int simnic_gpu_adopt(uint64_t addr, size_t size, int fd) {
  struct simnic_gpu unused;
  return add_gpu(addr, size, fcntl(fd, F_DUPFD_CLOEXEC, 0), &unused);
}

int simnic_gpu_free(uint64_t addr) {
  EXCLUSIVE;
  struct gpu **link = &allocations;
  while (*link && (*link)->is.addr != addr) link = &(*link)->next;
  struct gpu *gpu = *link;
  if (!gpu) return EINVAL;
  if (gpu->references > 1) violation("gpu", "GPU memory at %#lx was freed with %d registrations", addr, gpu->references - 1);
  *link = gpu->next;
  release_gpu(gpu);
  return 0;
}
