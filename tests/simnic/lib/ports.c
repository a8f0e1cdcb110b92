// Faults that take effect at once: ports, addresses, devices, queues and held traffic.
#include "nic.h"

void flip_port(struct device *device, int number, enum simnic_switch which, bool on) {
  struct port *port = port_of(device, number);
  bool *flag = which == SIMNIC_PORT_DOWN ? &port->is.down : which == SIMNIC_BLACKHOLE ? &port->blackhole : &port->held;
  if (which == SIMNIC_PORT_DOWN && *flag != on) raise_device_event(device, on ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE, number);
  *flag = on;
}

static struct device *device_named(const char *name) {
  struct fabric *fabric = current_fabric();
  for (int i = 0; i < fabric->is.devices; i++)
    if (strcmp(fabric->devices[i].is.name, name) == 0) return &fabric->devices[i];
  return NULL;
}

int simnic_switch(const char *name, int number, enum simnic_switch which, bool on) {
  EXCLUSIVE;
  struct fabric *fabric = current_fabric();
  const struct device *only = device_named(name);
  if (name[0] && (!only || (number && !port_of(only, number)))) return ENODEV;
  for (struct device *device = fabric->devices; device < fabric->devices + fabric->is.devices; device++)
    for (int port = 1; port <= device->is.ports; port++)
      if ((!only || device == only) && (!number || port == number)) flip_port(device, port, which, on);
  run_engine(shard, NULL);
  return 0;
}

int simnic_impair(const char *name, int number, const struct simnic_impairment *impairment) {
  EXCLUSIVE;
  struct device *device = device_named(name);
  struct port *port = device ? port_of(device, number) : NULL;
  if (!port) return ENODEV;
  port->impairment = *impairment;
  run_engine(shard, NULL);
  return 0;
}

int simnic_set_gid(const char *name, int number, int index, const struct simnic_gid *gid) {
  EXCLUSIVE;
  struct device *device = device_named(name);
  struct port *port = device ? port_of(device, number) : NULL;
  if (!port || index < 0 || index >= SIMNIC_GIDS) return ENODEV;
  port->is.gids[index] = *gid;
  raise_device_event(device, IBV_EVENT_GID_CHANGE, number);
  run_engine(shard, NULL);
  return 0;
}

bool simnic_carries(const char *name) {
  EXCLUSIVE;
  const struct device *device = device_named(name);
  for (int i = 0; device && !device->dead && i < device->is.ports; i++)
    if (!device->ports[i].is.down && !device->ports[i].blackhole) return true;
  return false;
}

int simnic_kill_device(const char *name) {
  EXCLUSIVE;
  struct device *device = device_named(name);
  if (!device) return ENODEV;
  device->dead = true;
  raise_device_event(device, IBV_EVENT_DEVICE_FATAL, 0);
  for (struct qp *qp = NULL; (qp = next_qp(qp));)
    if (qp->device == device) halt(shard, qp);
  run_engine(shard, NULL);
  return 0;
}

int simnic_hold_qp(uint32_t number, bool on) {
  EXCLUSIVE;
  struct qp *qp = qp_numbered(number);
  if (!qp) return ENOENT;
  qp->held = on;
  run_engine(shard, NULL);
  return 0;
}

int simnic_blackhole_qp(uint32_t number, bool on) {
  EXCLUSIVE;
  struct qp *qp = qp_numbered(number);
  if (!qp) return ENOENT;
  qp->blackhole = on;
  run_engine(shard, NULL);
  return 0;
}

int simnic_kill_qp(uint32_t number) {
  EXCLUSIVE;
  struct qp *qp = qp_numbered(number);
  if (!qp) return ENOENT;
  qp->fatal = true;
  halt(shard, qp);
  raise_event(CONTEXT(qp->ibv.context), (struct ibv_async_event){.element.qp = &qp->ibv, .event_type = IBV_EVENT_QP_FATAL});
  run_engine(shard, NULL);
  return 0;
}

int simnic_overrun_cq(uint32_t number) {
  EXCLUSIVE;
  struct qp *qp = qp_numbered(number);
  if (!qp) return ENOENT;
  overrun(CQ(qp->ibv.send_cq));
  return 0;
}
