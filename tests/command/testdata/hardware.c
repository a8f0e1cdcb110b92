// Preloaded into the command, this configures the simulated NIC from the environment.
//
//   HARDWARE  a device for each comma-separated entry, which names how it differs from a
//             sound RoCE port: ib, down, mtu1024, slow, noaddress, blackhole, dmabuf, connectx8
//   SUBNET    the second byte of their addresses
//   CORRUPT   if set, a bit flips in each large two-sided transfer
#include <stdlib.h>
#include <string.h>

#include "../../simnic/simnic.h"

__attribute__((constructor)) static void configure(void) {
  enum { MOST = 8, FOUR_LANES = 2, QDR = 4, EDR = 32 };
  struct simnic_topology topology = {.sysfs = "/nonexistent"};
  struct simnic_device devices[MOST];
  struct simnic_port ports[MOST];
  const char *entries[MOST];
  int subnet = getenv("SUBNET") ? atoi(getenv("SUBNET")) : 0;
  for (char *rest = strdup(getenv("HARDWARE")); rest && *rest && topology.devices < MOST;) {
    int i = topology.devices++;
    const char *is = entries[i] = strsep(&rest, ",");
    bool ib = strstr(is, "ib");
    devices[i] = (struct simnic_device){
        .name = {'s', 'i', 'm', '0' + i}, .guid = 1 + i, .ports = 1, .max_qps = 1 << 18, .max_wrs = 32768,
        .max_cqes = 1 << 20, .max_reads = 16, .max_inline = 512, .atomics = true, .dmabuf = strstr(is, "dmabuf")};
    if (strstr(is, "connectx8")) strcpy(devices[i].name, "mlx5_8");
    ports[i] = (struct simnic_port){
        .infiniband = ib, .lid = ib ? 1 + i + subnet * MOST : 0, .down = strstr(is, "down"), .width = FOUR_LANES,
        .speed = strstr(is, "slow") ? QDR : EDR, .mtu = strstr(is, "mtu1024") ? 1024 : 4096, .max_message = 1 << 30,
        .gids = {{{0xfe, 0x80, [12] = subnet, [15] = 1 + i}, 2}}};
    if (!ib && !strstr(is, "noaddress")) ports[i].gids[1] = (struct simnic_gid){{[10] = 0xff, 0xff, 10, subnet, i, 1}, 2};
  }
  if (simnic_configure(&topology, devices, ports)) abort();
  for (int i = 0; i < topology.devices; i++)
    if (strstr(entries[i], "blackhole")) simnic_switch(devices[i].name, 0, SIMNIC_BLACKHOLE, true);
  if (getenv("CORRUPT")) simnic_corrupt(65536);
}
