// The hardware that exists, and the list of devices.
#include "nic.h"

static struct fabric *current;

void release_fabric(struct fabric *fabric) {
  if (!fabric || --fabric->references) return;
  for (int i = 0; i < fabric->is.devices; i++) free(fabric->devices[i].ports);
  free(fabric);
}

static int describe(struct device *device, int index, const struct simnic_port *ports) {
  struct ibv_device *ibv = &device->ibv;
  const char *sysfs = device->fabric->is.sysfs;
  ibv->node_type = IBV_NODE_CA;
  ibv->transport_type = IBV_TRANSPORT_IB;
  snprintf(ibv->name, sizeof ibv->name, "%s", device->is.name);
  snprintf(ibv->dev_name, sizeof ibv->dev_name, "uverbs%d", index);
  if (snprintf(ibv->dev_path, sizeof ibv->dev_path, "%s/class/infiniband_verbs/uverbs%d", sysfs, index) >= IBV_SYSFS_PATH_MAX ||
      snprintf(ibv->ibdev_path, sizeof ibv->ibdev_path, "%s/class/infiniband/%s", sysfs, device->is.name) >= IBV_SYSFS_PATH_MAX)
    return ENAMETOOLONG;
  if (device->is.ports < 1 || device->is.ports > UINT8_MAX) return EINVAL;
  if (!(device->ports = calloc(device->is.ports, sizeof *device->ports))) return ENOMEM;
  for (int i = 0; i < device->is.ports; i++) device->ports[i].is = ports[i];
  return 0;
}

static int install(const struct simnic_topology *topology, const struct simnic_device *devices, const struct simnic_port *ports) {
  struct fabric *fabric = calloc(1, sizeof *fabric + topology->devices * sizeof *fabric->devices);
  if (!fabric) return ENOMEM;
  fabric->is = *topology;
  fabric->references = 1;
  for (int i = 0; i < topology->devices; ports += devices[i++].ports) {
    fabric->devices[i] = (struct device){.is = devices[i], .fabric = fabric};
    int error = describe(&fabric->devices[i], i, ports);
    if (error) {
      release_fabric(fabric);
      return error;
    }
  }
  release_fabric(current);
  current = fabric;
  return 0;
}

int simnic_configure(const struct simnic_topology *topology, const struct simnic_device *devices, const struct simnic_port *ports) {
  EXCLUSIVE;
  return install(topology, devices, ports);
}

// NCCL reads the version of a GID from the real /sys when it compares two of one family,
// so there is only one of each.
static void install_default(void) {
  enum { DEVICES = 2, FOUR_LANES = 2, EDR = 32 };
  struct simnic_topology topology = {.sysfs = "/nonexistent", .devices = DEVICES};
  struct simnic_device devices[DEVICES];
  struct simnic_port ports[DEVICES];
  for (int i = 0; i < DEVICES; i++) {
    devices[i] = (struct simnic_device){
        .name = {'s', 'i', 'm', '0' + i}, .guid = 0x0200510000000001 + i, .ports = 1, .max_qps = 1 << 18, .max_wrs = 32768,
        .max_cqes = (1 << 22) - 1, .max_reads = 16, .max_inline = 512, .atomics = true};
    ports[i] = (struct simnic_port){
        .width = FOUR_LANES, .speed = EDR, .mtu = 4096, .max_message = 1 << 30,
        .gids = {{{0xfe, 0x80, [11] = 0x51, [13] = i, [15] = 1}, 2}, {{[10] = 0xff, 0xff, 10, 0, i, 1}, 2}}};
  }
  if (install(&topology, devices, ports)) abort();
}

struct fabric *current_fabric(void) {
  if (!current) install_default();
  return current;
}

struct port *port_of(const struct device *device, unsigned number) {
  return number >= 1 && number <= (unsigned)device->is.ports ? &device->ports[number - 1] : NULL;
}

const struct simnic_gid *gid_at(const struct port *port, unsigned index) {
  static const uint8_t hole[16];
  return index < SIMNIC_GIDS && memcmp(port->is.gids[index].raw, hole, sizeof hole) ? &port->is.gids[index] : NULL;
}

struct list {
  struct fabric *fabric;
  struct ibv_device *devices[];
};

struct ibv_device **ibv_get_device_list(int *count) {
  EXCLUSIVE;
  int error = call_fault(shard, __func__);
  if (error) return refuse(error);
  struct fabric *fabric = current_fabric();
  struct list *list = calloc(1, sizeof *list + (fabric->is.devices + 1) * sizeof *list->devices);
  if (!list) return NULL;
  list->fabric = fabric;
  fabric->references++;
  for (int i = 0; i < fabric->is.devices; i++) list->devices[i] = &fabric->devices[i].ibv;
  if (count) *count = fabric->is.devices;
  return list->devices;
}

void ibv_free_device_list(struct ibv_device **devices) {
  EXCLUSIVE;
  struct list *list = OUTER(devices, struct list, devices);
  release_fabric(list->fabric);
  free(list);
}

const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }

int ibv_fork_init(void) { return 0; }
