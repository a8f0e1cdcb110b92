// The controls of the simulated NIC, which its libibverbs.so.1 exports beside the verbs.
// A C host finds them with dlsym; the Go package in this directory documents each in full.
//
// Until simnic_configure is called there are two RoCE devices, sim0 and sim1, that reach
// each other, in fast mode, or in seeded mode if SIMNIC_SEED is set to a number above 0.
// SIMNIC_CONTROL_US and SIMNIC_MAX_PINNED are the first values of simnic_delay_calls and simnic_limit_pinned.
// Functions that return int give 0 or an errno.
#ifndef SIMNIC_H
#define SIMNIC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { SIMNIC_NAME = 64, SIMNIC_TEXT = 256, SIMNIC_GIDS = 32 };

struct simnic_counters {
  // Alive now, on the devices of the current topology.
  int64_t contexts, pds, cqs, qps, mrs, registered_bytes;
  // Totals since the last reset. Completions are counted when they are queued.
  uint64_t calls, registrations, send_posts, recv_posts, send_wrs, recv_wrs, completions, bytes;
  uint64_t violations, faults;
};
void simnic_counters(struct simnic_counters *out);

// Seed 0 is fast mode. Any other delays each work request by up to max_delay_ns, and tears writes.
void simnic_set_mode(uint64_t seed, uint64_t max_delay_ns);
uint64_t simnic_seed(void);
void simnic_set_retry_delay(uint64_t ns);

// Makes the control call that is named sleep, or with "" all of them.
int simnic_delay_calls(const char *only, uint64_t ns);
void simnic_sleepers(unsigned *now, unsigned *most);
// Acts like RLIMIT_MEMLOCK. 0 is no limit.
void simnic_limit_pinned(uint64_t bytes);
uint64_t simnic_pinned(void);

// Disarms the faults and zeroes the totals and the violations.
void simnic_reset(void);
// Copies out a violation as "rule: detail". Only the first few are kept.
bool simnic_violation(unsigned index, char text[SIMNIC_TEXT]);

struct simnic_gid {
  uint8_t raw[16]; // all zero for a hole
  uint8_t version; // of RoCE
};

struct simnic_port {
  bool infiniband, other_link, down, needs_grh, routed, no_router;
  uint8_t foreign_gids; // how many entries, from 0 on, belong to another network namespace
  uint16_t lid;
  uint8_t width;  // as in ibv_port_attr
  uint16_t effective_speed; // what ibv_query_port_speed answers, or 0 if the driver lacks it
  uint32_t speed; // as in ibv_port_attr, extended speeds included
  uint32_t mtu, max_message;
  int network;
  struct simnic_gid gids[SIMNIC_GIDS];
};

struct simnic_device {
  char name[SIMNIC_NAME];
  uint64_t guid;
  int ports, open_errno;
  int max_qps, max_wrs, max_cqes, max_reads, max_inline;
  bool atomics, dmabuf;
  bool unordered;       // a torn write lands in any order, even in strictly ordered memory
  bool truncates;       // attributes that are too wide lose their high bits, and are no violation
  uint32_t ece_options; // 0 if the device has no ECE
  uint32_t vendor;
  bool flushes_unpolled;  // entering the error state turns unpolled successes into flushes
  bool hides_max_message; // its ports report max_msg_sz as 0
  bool ignores_timeout;   // it retries for the retry delay, whatever the queue pair's timeout
  bool barred_from_gpu;   // it registers GPU memory, and every access to that fails
};

struct simnic_topology {
  char sysfs[SIMNIC_TEXT];
  int devices;
  bool peermem;
  uint64_t max_registered; // 0 for no limit
  uint64_t resolve_ns;     // unless 0, RTR to a RoCE address that does not answer gives ETIMEDOUT after so long
};

// Replaces the topology. ports holds those of the first device, then the second's, and so on.
int simnic_configure(const struct simnic_topology *topology, const struct simnic_device *devices,
                     const struct simnic_port *ports);

struct simnic_call_fault {
  uint64_t nth; // from 1; 0 disarms
  bool onwards, releases;
  int error;
  char only[SIMNIC_NAME];
};
void simnic_fail_call(const struct simnic_call_fault *fault);

enum simnic_loss { SIMNIC_NO_LOSS, SIMNIC_DATA_LOST, SIMNIC_ACK_LOST, SIMNIC_PACKET_LOST };

struct simnic_wr_fault {
  uint64_t nth;
  char device[SIMNIC_NAME];
  uint32_t status; // for SIMNIC_NO_LOSS
  enum simnic_loss loss;
  bool at_target, port_down;
};
int simnic_fail_wr(const struct simnic_wr_fault *fault);
// Describes the first fault that fired since the last reset.
bool simnic_fired(char text[SIMNIC_TEXT]);

enum simnic_switch { SIMNIC_PORT_DOWN, SIMNIC_BLACKHOLE, SIMNIC_HOLD };
// Port 0 means every port of the device, and the empty name every device.
int simnic_switch(const char *device, int port, enum simnic_switch which, bool on);
// Faults of a link that raise no event. All zero is a sound link.
struct simnic_impairment {
  uint64_t bytes_per_second;
  uint32_t max_packet, losses_per_million;
  bool mute, deaf;
};
int simnic_impair(const char *device, int port, const struct simnic_impairment *impairment);
int simnic_blackhole_qp(uint32_t number, bool on);
int simnic_set_gid(const char *device, int port, int index, const struct simnic_gid *gid);
// Whether some port of the device is up and no blackhole, and the device is alive.
bool simnic_carries(const char *device);
int simnic_kill_device(const char *device);
// Flips a bit in every transfer of at least so many bytes that lands in one piece. Call it before any traffic.
void simnic_corrupt(size_t least);
int simnic_hold_qp(uint32_t number, bool on);
// Each of these two shows only as an asynchronous event. Both take the number of a queue pair.
int simnic_kill_qp(uint32_t number);
int simnic_overrun_cq(uint32_t number);

struct simnic_qp {
  char device[SIMNIC_NAME];
  uint32_t number, peer, state, access, port, pkey_index, mtu, lid, gid_index, sl, traffic_class;
  uint32_t timeout, retries, rnr_retries, reads, peer_reads, sends, receives, max_inline, ece_options;
  uint32_t waiting;
  uint64_t send_wrs, bytes;
  bool global;
  uint8_t gid[16];
  uint64_t creator_cpus; // the affinity of the thread that created it, among the first 64 processors
};

struct simnic_mr {
  char device[SIMNIC_NAME];
  uint64_t addr, size;
  uint32_t access, lkey, rkey;
  bool gpu, dmabuf;
};

// These fill in at most room entries, and return how many there are.
size_t simnic_qps(struct simnic_qp *out, size_t room);
size_t simnic_mrs(struct simnic_mr *out, size_t room);

struct simnic_gpu {
  uint64_t addr; // faults when the CPU touches it
  void *mirror;  // the same bytes, as the GPU sees them
  int fd;        // a duplicate of it is a dma-buf descriptor
};
int simnic_gpu_alloc(size_t size, struct simnic_gpu *out);
// Takes the caller's own mapping of the start of a file for GPU memory, until simnic_gpu_free.
// Any descriptor of that file is then a dma-buf, which begins at the descriptor's file position.
int simnic_gpu_adopt(uint64_t addr, size_t size, int fd);
int simnic_gpu_free(uint64_t addr);

#endif
