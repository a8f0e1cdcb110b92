// The simulated NIC: setting it up, and the scenarios in which its ports fail.
#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <fstream>
#include <thread>

#include "job.h"

extern "C" {
#include "../../simnic/simnic.h"
}

namespace job {
namespace {

void *library;
std::vector<simnic_device> devices;

#define NIC(function) reinterpret_cast<decltype(function) *>(dlsym(library, #function))

template <typename T>
std::vector<T> read(std::ifstream &file, size_t count) {
  std::vector<T> items(count);
  if (!file.read(reinterpret_cast<char *>(items.data()), count * sizeof(T))) fail("nic= does not name a whole file of hardware");
  return items;
}

// With silent=1 the port drops every packet, and looks active.
void setDown(size_t device, bool down) {
  if (!library) fail("this scenario needs the simulated NIC");
  enum simnic_switch fault = option("silent", 0) ? SIMNIC_BLACKHOLE : SIMNIC_PORT_DOWN;
  if (int error = NIC(simnic_switch)(devices[device % devices.size()].name, 0, fault, down)) fail("%s", strerror(error));
}

void sleepFor(size_t milliseconds) { std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds)); }

// Runs collectives for as long as rank 0 takes over the faults.
void underFaults(const Rank &rank, const std::function<void()> &faults) {
  Communicator comm = Communicator::init(rank, "job");
  runRound(comm, 0);
  rank.barrier("connected", rank.count);
  std::atomic<bool> over = false;
  std::jthread saboteur([&] {
    if (rank.number == 0) faults();
    over = true;
  });
  runRoundsUntil(comm, [&] { return over.load(); });
  comm.destroy();
}

}  // namespace

void startSimulatedNIC() {
  std::string path = textOption("nic", "");
  if (path.empty()) return;
  library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_GLOBAL);
  if (!library || !NIC(simnic_configure)) fail("the simulated NIC is not on LD_LIBRARY_PATH");
  std::ifstream file(path);
  simnic_topology topology = read<simnic_topology>(file, 1)[0];
  devices = read<simnic_device>(file, topology.devices);
  size_t ports = 0;
  for (const simnic_device &device : devices) ports += device.ports;
  if (int error = NIC(simnic_configure)(&topology, devices.data(), read<simnic_port>(file, ports).data())) fail("%s", strerror(error));
  NIC(simnic_set_retry_delay)(option("retry_ms", 50) * 1000000);
}

void reportSimulatedNIC() {
  if (!library) return;
  struct simnic_counters counters;
  NIC(simnic_counters)(&counters);
  report("nic_bytes", counters.bytes);
  report("nic_violations", counters.violations);
  report("nic_qps_left", counters.qps);
  char text[SIMNIC_TEXT];
  for (unsigned i = 0; NIC(simnic_violation)(i, text); i++) fprintf(stderr, "the simulated NIC was misused: %s\n", text);
}

void flaps(const Rank &rank) {
  underFaults(rank, [] {
    size_t down = option("down_ms", 100);
    for (size_t flap = 0; flap < option("flaps", 8); flap++) {
      setDown(flap, true);
      sleepFor(down);
      setDown(flap, false);
      sleepFor(down);
    }
  });
}

// The second port must be able to stand in for the first, which stays down.
void portEvent(const Rank &rank) {
  Communicator comm = Communicator::init(rank, "job");
  runRound(comm, 0);
  rank.barrier("connected", rank.count);
  if (rank.number == 0) setDown(0, true);
  rank.barrier("down", rank.count);
  runRound(comm, 1);
  comm.destroy();
}

}  // namespace job
