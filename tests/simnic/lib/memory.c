// Protection domains, registrations and their keys.
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "nic.h"

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif

// A key is a slot, a generation, and a last bit that tells an rkey from an lkey.
enum { KEY_SHIFT = 32 - SLOT_BITS, KEY_GENERATIONS = 1 << (KEY_SHIFT - 1) };

static struct table pds, mrs;

struct ibv_pd *ibv_alloc_pd(struct ibv_context *ibv) {
  EXCLUSIVE;
  struct context *context = CONTEXT(ibv);
  if (!alive(&context->object, __func__)) return refuse(EINVAL);
  int error = call_fault(shard, __func__);
  if (error || context->device->dead) return refuse(error ? error : EIO);
  struct pd *pd = table_take(&pds, sizeof *pd);
  if (!pd) return refuse(ENOMEM);
  pd->ibv = (struct ibv_pd){.context = ibv, .handle = pd->object.slot};
  pd->device = context->device;
  context->children++;
  pd->device->fabric->live.pds++;
  return &pd->ibv;
}

int ibv_dealloc_pd(struct ibv_pd *ibv) {
  EXCLUSIVE;
  struct pd *pd = PD(ibv);
  if (!alive(&pd->object, __func__)) return EINVAL;
  if (pd->children) {
    violation("busy", "a domain of %s was released with %d registrations and queue pairs", pd->device->is.name, pd->children);
    return EBUSY;
  }
  CONTEXT(ibv->context)->children--;
  pd->device->fabric->live.pds--;
  table_release(&pds, &pd->object);
  return release_fault(__func__);
}

static int admit(struct shard *shard, struct pd *pd, unsigned access, const char *call) {
  const unsigned writes = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
  if (!alive(&pd->object, call)) return EINVAL;
  int error = call_fault(shard, call);
  if (error || pd->device->dead) return error ? error : EIO;
  if (access & ~(writes | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING) ||
      (access & writes && !(access & IBV_ACCESS_LOCAL_WRITE))) {
    violation("access", "%s was given the flags %#x; remote writes and atomics need local write", call, access);
    return EINVAL;
  }
  return 0;
}

static uint64_t pinned_bytes(const struct mr *mr) { return mr->gpu ? 0 : mr->ibv.length; }

static struct ibv_mr *enter(struct shard *shard, struct pd *pd, struct mr wanted) {
  struct fabric *fabric = pd->device->fabric;
  if (fabric->is.max_registered && fabric->live.registered_bytes + wanted.ibv.length > fabric->is.max_registered) return refuse(ENOMEM);
  if (!pin(pinned_bytes(&wanted))) return refuse(ENOMEM);
  struct mr *mr = table_take(&mrs, sizeof *mr);
  if (!mr) {
    unpin(pinned_bytes(&wanted));
    return refuse(ENOMEM);
  }
  wanted.object = mr->object;
  *mr = wanted;
  mr->ibv.context = pd->ibv.context;
  mr->ibv.pd = &pd->ibv;
  mr->ibv.handle = mr->object.slot;
  mr->ibv.lkey = mr->object.slot << KEY_SHIFT | mr->object.generation % KEY_GENERATIONS << 1;
  mr->ibv.rkey = mr->ibv.lkey | 1;
  mr->unreachable = mr->gpu && pd->device->is.barred_from_gpu;
  if (mr->gpu) mr->gpu->references++;
  pd->children++;
  fabric->live.mrs++;
  fabric->live.registered_bytes += mr->ibv.length;
  shard->totals.registrations++;
  return &mr->ibv;
}

// Only the ends are tried for their protection, so that a huge sparse range stays cheap.
static bool can_pin(uintptr_t addr, size_t size, bool writable) {
  uintptr_t page = sysconf(_SC_PAGESIZE), first = addr & -page, last = (addr + size - 1) & -page;
  if (last < first || msync((void *)first, last - first + page, MS_ASYNC)) return false;
  int advice = writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
  bool kernel_can_tell = madvise((void *)first, 0, advice) == 0;
  return !kernel_can_tell || (madvise((void *)first, page, advice) == 0 && madvise((void *)last, page, advice) == 0);
}

static struct ibv_mr *register_range(struct ibv_pd *pd, void *addr, size_t size, uint64_t iova, unsigned access) {
  take_time("ibv_reg_mr");
  bool pinned = size && can_pin((uintptr_t)addr, size, access & IBV_ACCESS_LOCAL_WRITE);
  EXCLUSIVE;
  int error = admit(shard, PD(pd), access, "ibv_reg_mr");
  if (error || !size) return refuse(error ? error : EINVAL);
  struct mr mr = {.ibv = {.addr = addr, .length = size}, .iova = iova, .bytes = addr, .access = access, .gpu = gpu_at((uintptr_t)addr)};
  if (mr.gpu) {
    uint64_t offset = (uintptr_t)addr - mr.gpu->is.addr;
    pinned = PD(pd)->device->fabric->is.peermem && size <= mr.gpu->size - offset;
    mr.bytes = (char *)mr.gpu->is.mirror + offset;
  }
  return pinned ? enter(shard, PD(pd), mr) : refuse(EFAULT);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t size, uint64_t iova, unsigned access) {
  return register_range(pd, addr, size, iova, access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t size, int access) {
  return register_range(pd, addr, size, (uintptr_t)addr, access);
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t size, uint64_t iova, int fd, int access) {
  take_time(__func__);
  EXCLUSIVE;
  int error = admit(shard, PD(pd), access, __func__);
  if (error || !PD(pd)->device->is.dmabuf) return refuse(error ? error : EOPNOTSUPP);
  // This is how programs probe for dma-buf.
  if (fd == -1) return refuse(EBADF);
  struct stat file;
  bool open = fstat(fd, &file) == 0;
  struct gpu *gpu = open ? gpu_of_inode(file.st_ino, iova) : NULL;
  if (!gpu) {
    violation("dmabuf", "descriptor %d is %s", fd, open ? "not a dma-buf" : "closed");
    return refuse(open ? EINVAL : EBADF);
  }
  offset += lseek(fd, 0, SEEK_CUR);
  if (!size || offset > gpu->size || size > gpu->size - offset || (offset ^ iova) % sysconf(_SC_PAGESIZE)) {
    violation("dmabuf", "%zu bytes at offset %lu and address %#lx do not fit a dma-buf of %zu", size, offset, iova, gpu->size);
    return refuse(EINVAL);
  }
  return enter(shard, PD(pd), (struct mr){.ibv = {.addr = (void *)offset, .length = size}, .iova = iova,
                                          .bytes = (char *)gpu->is.mirror + offset, .access = access, .gpu = gpu, .dmabuf = true});
}

int ibv_dereg_mr(struct ibv_mr *ibv) {
  take_time(__func__);
  EXCLUSIVE;
  struct mr *mr = OUTER(ibv, struct mr, ibv);
  if (!alive(&mr->object, __func__)) return EINVAL;
  struct pd *pd = PD(ibv->pd);
  pd->children--;
  pd->device->fabric->live.mrs--;
  pd->device->fabric->live.registered_bytes -= ibv->length;
  unpin(pinned_bytes(mr));
  if (mr->gpu) release_gpu(mr->gpu);
  table_release(&mrs, &mr->object);
  return release_fault(__func__);
}

struct span translate(const struct ibv_pd *pd, uint32_t key, bool remote, uint64_t addr, uint64_t size, unsigned access) {
  const struct mr *mr = table_at(&mrs, key >> KEY_SHIFT);
  if (!mr || (key & 1) != remote) return (struct span){.rule = "key"};
  if (!mr->object.live || (key & ~1u) != mr->ibv.lkey || mr->unreachable) return (struct span){0};
  if (mr->ibv.pd != pd) return (struct span){.rule = "key"};
  uint64_t offset = addr - mr->iova;
  if (offset > mr->ibv.length || size > mr->ibv.length - offset) return (struct span){.rule = "bounds"};
  if (access & ~mr->access) return (struct span){.rule = "access"};
  return (struct span){.bytes = mr->bytes + offset, .any_order = mr->access & IBV_ACCESS_RELAXED_ORDERING || PD(pd)->device->is.unordered};
}

size_t simnic_mrs(struct simnic_mr *out, size_t room) {
  EXCLUSIVE;
  size_t count = 0;
  for (uint32_t slot = 1; slot <= mrs.used; slot++) {
    const struct mr *mr = table_at(&mrs, slot);
    if (!mr->object.live) continue;
    const struct device *device = PD(mr->ibv.pd)->device;
    if (device->fabric != current_fabric() || count++ >= room) continue;
    *out = (struct simnic_mr){.addr = mr->iova, .size = mr->ibv.length, .access = mr->access, .lkey = mr->ibv.lkey,
                              .rkey = mr->ibv.rkey, .gpu = mr->gpu, .dmabuf = mr->dmabuf};
    memcpy(out++->device, device->is.name, SIMNIC_NAME);
  }
  return count;
}
