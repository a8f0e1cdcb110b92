// The commands of driven ranks. The nth rank of a process reads them from descriptor 3 + n, one to
// a line, and answers each with a line once it is done:
//
//   hello              does nothing, so the answer shows that the plugin has started
//   listen             begins a mesh, and answers with its handles in hexadecimal
//   connect HANDLE...  completes it
//   round              moves checked messages on every mesh
//   close              closes all, and ends the rank
//
// The process also reads "DEVICE FAULT 0|1" from standard input, for the simulated NIC, and answers on
// standard output. set_fault lists the faults.
#include "driven.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/simnic/simnic.h"

enum { FIRST_DESCRIPTOR = 3, MAX_MESHES = 4 };

// How long a NIC tries at the default NCCL_IB_TIMEOUT.
static const uint64_t nic_retries_ns = 30000000000;

void doze(double last_moved_ns) {
  const double shortest_ms = 0.5, longest_ms = 25;
  double ms = shortest_ms + (now_ns() - last_moved_ns) / 4e6;
  sleep_ms(ms < longest_ms ? ms : longest_ms);
}

static void print_handles(FILE *out, char (*handles)[NCCL_NET_HANDLE_MAXSIZE], size_t count) {
  for (size_t i = 0; i < count; i++) {
    for (size_t at = 0; at < sizeof *handles; at++) fprintf(out, "%02hhx", (unsigned char)handles[i][at]);
    fputc(' ', out);
  }
}

static void parse_handles(char *text, char (*handles)[NCCL_NET_HANDLE_MAXSIZE]) {
  size_t count = 0;
  for (char *word; (word = strsep(&text, " ")); count++) {
    REQUIRE(count < MAX_HANDLES && strlen(word) == 2 * sizeof *handles, "handle %zu is surplus or damaged", count);
    for (size_t at = 0; at < sizeof *handles; at++) sscanf(word + 2 * at, "%2hhx", (unsigned char *)&handles[count][at]);
  }
}

static void obey(const struct rank *thread) {
  const struct mesh_kind *kind = option("onesided") ? &one_sided_mesh : &two_sided_mesh;
  const struct plugin *plugin = (const struct plugin *)thread->arg + thread->id;
  FILE *in = fdopen(FIRST_DESCRIPTOR + thread->id, "r"), *out = fdopen(FIRST_DESCRIPTOR + thread->id, "w");
  REQUIRE(in && out, "descriptor %d must be a socket that brings commands", FIRST_DESCRIPTOR + thread->id);
  struct mesh meshes[MAX_MESHES];
  int count = 0;
  for (bool closed = false; !closed;) {
    char handles[MAX_HANDLES][NCCL_NET_HANDLE_MAXSIZE] = {0}, line[3 * sizeof handles], *rest = line;
    REQUIRE(fgets(line, sizeof line, in), "the driver is gone");
    line[strcspn(line, "\n")] = '\0';
    const char *command = strsep(&rest, " ");
    if (strcmp(command, "listen") == 0 && count < MAX_MESHES) {
      meshes[count] = (struct mesh){
          .plugin = plugin,
          .id = (int)option("first") + thread->id,
          .ranks = (int)option("ranks"),
          .serial = count,
          .links = (int)option("links"),
          .slot_size = option("size"),
      };
      print_handles(out, handles, kind->listen(&meshes[count], handles));
    } else if (strcmp(command, "connect") == 0 && count < MAX_MESHES) {
      parse_handles(rest, handles);
      kind->connect(&meshes[count++], handles);
    } else if (strcmp(command, "round") == 0) {
      for (struct mesh *mesh = meshes; mesh < meshes + count; mesh->rounds++, mesh++) kind->round(mesh);
    } else if (strcmp(command, "close") == 0) {
      while (count > 0) kind->close(&meshes[--count]);
      closed = true;
    } else {
      REQUIRE(strcmp(command, "hello") == 0, "cannot obey \"%s\"", command);
    }
    fputc('\n', out);
    fflush(out);
  }
}

#define NIC(function) ((typeof(function) *)dlsym(verbs, #function))

// Loses the routes of the device's present queue pairs, and not those of later ones.
static void lose_routes(void *verbs, const char *device, bool on) {
  enum { ROOM = 1024 };
  static struct simnic_qp qps[ROOM];
  size_t count = NIC(simnic_qps)(qps, ROOM);
  for (size_t i = 0; i < count && i < ROOM; i++)
    if (strcmp(qps[i].device, device) == 0) NIC(simnic_blackhole_qp)(qps[i].number, on);
}

static int set_fault(void *verbs, const char *device, const char *fault, bool on) {
  struct simnic_impairment impairment = {0};
  if (strcmp(fault, "down") == 0) return NIC(simnic_switch)(device, 0, SIMNIC_PORT_DOWN, on);
  if (strcmp(fault, "blackhole") == 0) return NIC(simnic_switch)(device, 0, SIMNIC_BLACKHOLE, on);
  if (strcmp(fault, "routes") == 0) {
    lose_routes(verbs, device, on);
    return 0;
  }
  if (strcmp(fault, "memlock") == 0) {
    NIC(simnic_limit_pinned)(on ? NIC(simnic_pinned)() + 1 : 0);
    return 0;
  }
  if (strcmp(fault, "mute") == 0) impairment.mute = on;
  if (strcmp(fault, "lossy") == 0) impairment.losses_per_million = on ? 50000 : 0;
  if (strcmp(fault, "slow") == 0) impairment.bytes_per_second = on ? 256 << 10 : 0;
  return NIC(simnic_impair)(device, 1, &impairment);
}

static void *operate_nic(void *verbs) {
  char device[SIMNIC_NAME], fault[16];
  for (int on; scanf("%63s %15s %d", device, fault, &on) == 3; puts(""))
    REQUIRE(!set_fault(verbs, device, fault, on), "the simulated NIC has no device %s", device);
  return NULL;
}

static void serve_simulated_nic(void) {
  void *verbs = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD);
  typeof(simnic_set_retry_delay) *set_retry_delay = verbs ? dlsym(verbs, "simnic_set_retry_delay") : NULL;
  if (!set_retry_delay) return;
  set_retry_delay(nic_retries_ns);
  pthread_t thread;
  REQUIRE(!pthread_create(&thread, NULL, operate_nic, verbs), "cannot start a thread");
}

void driven(void) {
  int threads = (int)option("threads"), devices;
  REQUIRE(threads >= 1 && option("ranks") * option("links") <= MAX_HANDLES, "too many ranks or links, or no thread");
  struct plugin plugins[threads];
  for (int i = 0; i < threads; i++) {
    plugin_open(&plugins[i]);
    CHECK(plugins[i].net->devices(&devices));
    plugins[i].dev = (plugins[i].dev + i) % devices;
  }
  serve_simulated_nic();
  run_threads(threads, obey, plugins);
  for (int i = 0; i < threads; i++) plugin_close(&plugins[i]);
}
