// Opening a device, and asking about it.
#include <endian.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "nic.h"

static struct table contexts;

// The three lengths that struct ibv_port_attr has had end with flags, port_cap_flags2 and active_speed_ex.
enum { OLDEST_PORT_ATTR = 48, SPEED_EX_AT = 52, NEWEST_PORT_ATTR = 56 };

static int admit(struct shard *shard, struct ibv_context *context, const char *call) {
  if (!alive(&CONTEXT(context)->object, call)) return EINVAL;
  int error = call_fault(shard, call);
  return !error && CONTEXT(context)->device->dead ? EIO : error;
}

static int query_port(struct ibv_context *context, uint8_t number, struct ibv_port_attr *out, size_t size) {
  enum { DISABLED = 3, LINK_UP = 5, FASTEST_IN_A_BYTE = 128 };
  EXCLUSIVE;
  int error = admit(shard, context, "ibv_query_port");
  if (error) return error;
  const struct port *port = port_of(CONTEXT(context)->device, number);
  if (!port) return EINVAL;
  const struct simnic_port *is = &port->is;
  struct ibv_port_attr attr = {
      .state = is->down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
      .phys_state = is->down ? DISABLED : LINK_UP,
      .max_mtu = IBV_MTU_4096,
      .active_mtu = __builtin_ctz(is->mtu) - 7,
      .gid_tbl_len = SIMNIC_GIDS,
      .max_msg_sz = CONTEXT(context)->device->is.hides_max_message ? 0 : is->max_message,
      .pkey_tbl_len = 2,
      .lid = is->lid,
      .active_width = is->width,
      .active_speed = is->speed > FASTEST_IN_A_BYTE ? FASTEST_IN_A_BYTE : is->speed,
      .link_layer = is->other_link ? IBV_LINK_LAYER_UNSPECIFIED : is->infiniband ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET,
      .flags = is->needs_grh || !is->infiniband ? IBV_QPF_GRH_REQUIRED : 0,
  };
  memset(out, 0, size);
  memcpy(out, &attr, OLDEST_PORT_ATTR);
  if (size >= NEWEST_PORT_ATTR) memcpy((char *)out + SPEED_EX_AT, &is->speed, sizeof is->speed);
  return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *out) {
  return query_port(context, number, (struct ibv_port_attr *)out, OLDEST_PORT_ATTR);
}

int ibv_query_port_speed(struct ibv_context *context, uint32_t number, uint64_t *speed) {
  EXCLUSIVE;
  if (!alive(&CONTEXT(context)->object, __func__)) return EINVAL;
  const struct port *port = port_of(CONTEXT(context)->device, number);
  if (!port) return EINVAL;
  if (!port->is.effective_speed) return EOPNOTSUPP;
  *speed = port->is.effective_speed;
  return call_fault(shard, __func__);
}

struct ibv_context *ibv_open_device(struct ibv_device *ibv) {
  EXCLUSIVE;
  struct device *device = OUTER(ibv, struct device, ibv);
  int error = call_fault(shard, __func__);
  if (error || (error = device->dead ? EIO : device->is.open_errno)) return refuse(error);
  int fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
  if (fd < 0) return NULL;
  struct context *context = table_take(&contexts, sizeof *context);
  if (!context) {
    close(fd);
    return refuse(ENOMEM);
  }
  context->device = device;
  context->next = device->contexts;
  device->contexts = context;
  context->verbs.query_port = query_port;
  context->verbs.sz = sizeof context->verbs;
  context->verbs.context = (struct ibv_context){
      .device = ibv,
      .ops = {.poll_cq = poll_cq, .post_send = post_send, .post_recv = post_recv},
      .cmd_fd = -1,
      .async_fd = fd,
      .num_comp_vectors = 1,
      .abi_compat = __VERBS_ABI_IS_EXTENDED,
  };
  device->fabric->references++;
  device->fabric->live.contexts++;
  return &context->verbs.context;
}

int ibv_close_device(struct ibv_context *ibv) {
  EXCLUSIVE;
  struct context *context = CONTEXT(ibv);
  if (!alive(&context->object, __func__)) return EINVAL;
  if (context->children) {
    violation("busy", "%s was closed with %d domains and completion queues", ibv->device->name, context->children);
    return EBUSY;
  }
  struct context **link = &context->device->contexts;
  while (*link != context) link = &(*link)->next;
  *link = context->next;
  drop_events(context, NULL);
  close(ibv->async_fd);
  context->device->fabric->live.contexts--;
  release_fabric(context->device->fabric);
  table_release(&contexts, &context->object);
  return release_fault(__func__);
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
  EXCLUSIVE;
  int error = admit(shard, context, __func__);
  if (error) return error;
  const struct simnic_device *is = &CONTEXT(context)->device->is;
  *attr = (struct ibv_device_attr){
      .fw_ver = "simulated",
      .node_guid = htobe64(is->guid),
      .sys_image_guid = htobe64(is->guid),
      .vendor_id = is->vendor,
      .max_mr_size = UINT64_MAX,
      .max_qp = is->max_qps,
      .max_qp_wr = is->max_wrs,
      .max_sge = 1,
      .max_sge_rd = 1,
      .max_cq = SLOTS - 1,
      .max_cqe = is->max_cqes,
      .max_mr = SLOTS - 1,
      .max_pd = SLOTS - 1,
      .max_qp_rd_atom = is->max_reads,
      .max_qp_init_rd_atom = is->max_reads,
      .atomic_cap = is->atomics ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE,
      .max_pkeys = 2,
      .phys_port_cnt = is->ports,
  };
  return 0;
}

static int query_gid(struct ibv_context *context, uint32_t number, uint32_t index, struct ibv_gid_entry *entry) {
  EXCLUSIVE;
  if (!alive(&CONTEXT(context)->object, "ibv_query_gid")) return EINVAL;
  const struct port *port = port_of(CONTEXT(context)->device, number);
  if (!port || index >= SIMNIC_GIDS) return EINVAL;
  // Holes do not count as calls, or they would be most of a fault sweep.
  const struct simnic_gid *gid = gid_at(port, index);
  int error = gid ? admit(shard, context, "ibv_query_gid") : ENODATA;
  if (error) return error;
  *entry = (struct ibv_gid_entry){.gid_index = index, .port_num = number, .gid_type = IBV_GID_TYPE_IB};
  if (!port->is.infiniband) entry->gid_type = gid->version == 2 ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1;
  memcpy(entry->gid.raw, gid->raw, sizeof gid->raw);
  return 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *entry, uint32_t flags,
                      size_t size) {
  return flags || size < sizeof *entry ? EINVAL : query_gid(context, port, index, entry);
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
  struct ibv_gid_entry entry = {0};
  int error = query_gid(context, port, index, &entry);
  if (error && error != ENODATA) {
    errno = error;
    return -1;
  }
  *gid = entry.gid;
  return 0;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey) {
  EXCLUSIVE;
  int error = admit(shard, context, __func__);
  if (error || !port_of(CONTEXT(context)->device, port) || index < 0 || index > 1) {
    errno = error ? error : EINVAL;
    return -1;
  }
  *pkey = htobe16(index ? 0x8001 : 0xffff);
  return 0;
}
