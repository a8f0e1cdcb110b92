// GPU memory: one file, mapped without access at the device pointer and again for the NIC.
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

struct gpu *gpu_of_inode(uint64_t inode) {
  struct gpu *gpu = allocations;
  while (gpu && gpu->inode != inode) gpu = gpu->next;
  return gpu;
}

void release_gpu(struct gpu *gpu) {
  if (--gpu->references) return;
  if ((void *)gpu->is.addr != MAP_FAILED) munmap((void *)gpu->is.addr, gpu->size);
  if (gpu->is.mirror != MAP_FAILED) munmap(gpu->is.mirror, gpu->size);
  close(gpu->is.fd);
  free(gpu);
}

int simnic_gpu_alloc(size_t size, struct simnic_gpu *out) {
  size_t page = sysconf(_SC_PAGESIZE);
  struct gpu *gpu = malloc(sizeof *gpu);
  if (!gpu) return ENOMEM;
  *gpu = (struct gpu){.size = size ? (size + page - 1) / page * page : page, .references = 1};
  gpu->is = (struct simnic_gpu){(uint64_t)MAP_FAILED, MAP_FAILED, memfd_create("simnic-gpu", MFD_CLOEXEC)};
  struct stat file;
  if (gpu->is.fd < 0 || ftruncate(gpu->is.fd, gpu->size) || fstat(gpu->is.fd, &file) ||
      (gpu->is.mirror = mmap(NULL, gpu->size, PROT_READ | PROT_WRITE, MAP_SHARED, gpu->is.fd, 0)) == MAP_FAILED ||
      (gpu->is.addr = (uint64_t)mmap(NULL, gpu->size, PROT_NONE, MAP_SHARED, gpu->is.fd, 0)) == (uint64_t)MAP_FAILED) {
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
