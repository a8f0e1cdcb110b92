// nccl-job SCENARIO [KEY=VALUE...]
//
//   meet=DIR   an empty directory that all ranks share
//   ranks=N    the size of the job
//   rank=I     this process is that rank. Without it, every rank is a thread with a GPU of its own
//   nic=FILE   the simulated NIC's hardware, as simnic.Config.Save writes it
//   seed=N     varies the data
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <map>
#include <sstream>
#include <thread>

#include "job.h"

namespace job {
namespace {

struct Scenario {
  const char *name;
  void (*run)(const Rank &rank);
  const char *description;
};

constexpr Scenario scenarios[] = {
    {"collectives", collectives, "each of ops= at each of sizes= (elements), for seconds=; pause_ms= between rounds; register=1"},
    {"driven", driven, "communicators and rounds of collectives, each on command"},
    {"lives", lives, "init, split, destroy, a second life that is aborted, and a third"},
    {"killed", killed, "the last rank dies in an alltoall; the others abort, and go on without it"},
    {"shrink", shrink, "the last rank dies; the others call ncclCommShrink"},
    {"steps", steps, "op= of elements= after compute_ms=, for ever; files in meet= delay or hang a rank, or abort all"},
    {"flaps", flaps, "collectives while the simulated ports go down in turn, flaps= times for down_ms="},
    {"port-event", portEvent, "collectives before and after the first simulated port goes down for good"},
    {"rma", hostRMA, "ncclPutSignal, ncclSignal and ncclWaitSignal"},
    {"window", windowThenCollectives, "a communicator with a window and GIN, and after it one with collectives"},
    {"gin", gin, "a kernel's puts, gets and signals, through NCCL's proxy"},
    {"perf", perf, "times op= at each of sizes= (bytes), as nccl-tests does"},
    {"touch", touchGPUMemory, "reads GPU memory with the CPU, which must fault"},
    {"missing", callMissingFunction, "calls what the stand-in lacks, which must abort"},
};

std::map<std::string, std::string> options;

size_t number(const std::string &text) {
  char *end;
  size_t value = strtoull(text.c_str(), &end, 10);
  std::string unit = end;
  if (end == text.c_str() || (unit != "" && unit != "K" && unit != "M")) fail("\"%s\" is not a number", text.c_str());
  return value << (unit == "K" ? 10 : unit == "M" ? 20 : 0);
}

const Scenario &parse(int argc, char **argv) {
  for (int i = 2; i < argc; i++) {
    std::string argument = argv[i];
    size_t equals = argument.find('=');
    if (equals == std::string::npos) fail("\"%s\" is not KEY=VALUE", argv[i]);
    options[argument.substr(0, equals)] = argument.substr(equals + 1);
  }
  for (const Scenario &scenario : scenarios)
    if (argc > 1 && scenario.name == std::string(argv[1])) return scenario;
  for (const Scenario &scenario : scenarios) fprintf(stderr, "%-12s %s\n", scenario.name, scenario.description);
  fail("usage: nccl-job SCENARIO meet=DIR ranks=N [rank=I] [KEY=VALUE...]");
}

void runAsThreads(const Scenario &scenario, int ranks) {
  std::vector<std::jthread> threads;
  for (int i = 0; i < ranks; i++) {
    threads.emplace_back([&scenario, i, ranks] {
      MUST(cudaSetDevice(i));
      scenario.run({.number = i, .count = ranks, .isThread = true});
    });
  }
}

}  // namespace

void fail(const char *format, ...) {
  char text[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  fprintf(stderr, "nccl-job: %s\n", text);
  fflush(nullptr);
  _exit(1);
}

void require(ncclResult_t result, const char *call) {
  if (result != ncclSuccess) fail("%s: %s: %s", call, ncclGetErrorString(result), ncclGetLastError(nullptr));
}

void require(cudaError_t result, const char *call) {
  if (result != cudaSuccess) fail("%s: CUDA error %d", call, result);
}

void report(const std::string &name, double value) {
  printf("%s %.10g\n", name.c_str(), value);
  fflush(stdout);
}

std::string textOption(const std::string &key, const std::string &otherwise) { return options.contains(key) ? options.at(key) : otherwise; }

size_t option(const std::string &key, size_t otherwise) { return options.contains(key) ? number(options.at(key)) : otherwise; }

std::vector<std::string> listOption(const std::string &key, const std::string &otherwise) {
  std::istringstream list(textOption(key, otherwise));
  std::vector<std::string> items;
  for (std::string item; std::getline(list, item, ',');) items.push_back(item);
  return items;
}

std::vector<size_t> sizesOption(const std::string &key, const std::string &otherwise) {
  std::vector<size_t> sizes;
  for (const std::string &item : listOption(key, otherwise)) sizes.push_back(number(item));
  return sizes;
}

}  // namespace job

int main(int argc, char **argv) {
  using namespace job;
  const Scenario &scenario = parse(argc, argv);
  int ranks = option("ranks", 2);
  startSimulatedNIC();
  if (options.contains("rank")) {
    scenario.run({.number = int(option("rank", 0)), .count = ranks, .isThread = false});
  } else {
    runAsThreads(scenario, ranks);
  }
  reportSimulatedNIC();
}
