#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "host.h"
#include "tests/nccl/builtin/builtin.h"

void host_logger(ncclDebugLogLevel level, unsigned long subsystems, const char *file, int line, const char *format,
                 ...) {
  (void)subsystems, (void)file, (void)line;
  const char *debug = getenv("NCCL_DEBUG");
  if (level != NCCL_LOG_WARN && !(debug && strcasecmp(debug, "INFO") == 0)) return;
  char text[4096];
  va_list args;
  va_start(args, format);
  vsnprintf(text, sizeof text, format, args);
  va_end(args);
  fprintf(stderr, "[%d] NCCL %s %s\n", getpid(), level == NCCL_LOG_WARN ? "WARN" : "INFO", text);
}

static void load_builtin(struct plugin *plugin, bool verbs) {
  static struct builtin *nccl;
  char error[BUILTIN_ERROR_SIZE];
  const char *path = getenv("NCCL_LIB");
  REQUIRE(path, "set NCCL_LIB to an unstripped libnccl.so.2");
  REQUIRE(nccl = builtin_open(path, error), "%s", error);
  if (verbs) REQUIRE(plugin->rma = builtin_rma_ib(nccl, error), "%s", error);
  REQUIRE(plugin->net = (verbs ? builtin_net_ib : builtin_net_socket)(nccl, error), "%s", error);
}

static void load_library(struct plugin *plugin, const char *name) {
  char file[4096];
  snprintf(file, sizeof file, strchr(name, '/') ? "%s" : "libnccl-net-%s.so", name);
  REQUIRE(plugin->library = dlopen(file, RTLD_NOW | RTLD_LOCAL), "%s", dlerror());
  REQUIRE(plugin->net = dlsym(plugin->library, "ncclNetPlugin_v12"), "%s", dlerror());
  plugin->rma = dlsym(plugin->library, "ncclRmaPlugin_v16");
}

void plugin_load(struct plugin *plugin) {
  *plugin = (struct plugin){0};
  const char *name = option_text("lib");
  bool verbs = strcmp(name, "IB") == 0;
  if (verbs || strcmp(name, "Socket") == 0)
    load_builtin(plugin, verbs);
  else
    load_library(plugin, name);
}

ncclResult_t plugin_try_init(struct plugin *plugin, ncclDebugLogger_t logger) {
  ncclNetCommConfig_v12_t config = {.trafficClass = NCCL_NET_TRAFFIC_CLASS_UNDEF};
  return plugin->net->init(&plugin->ctx, 1, &config, logger, NULL);
}

void plugin_init(struct plugin *plugin, ncclDebugLogger_t logger) {
  CHECK(plugin_try_init(plugin, logger));
  int count;
  CHECK(plugin->net->devices(&count));
  uint64_t dev = option("dev"), fuse = option("fuse");
  REQUIRE(fuse >= 1 && fuse <= NCCL_NET_MAX_DEVS_PER_NIC_V12 && dev < (uint64_t)count && dev + fuse <= (uint64_t)count,
          "dev=%s fuse=%s does not fit the %d devices present", option_text("dev"), option_text("fuse"), count);
  plugin->dev = (int)dev;
  if (fuse > 1) {
    ncclNetVDeviceProps_v12_t members = {0};
    for (; members.ndevs < (int)fuse; members.ndevs++) members.devs[members.ndevs] = plugin->dev + members.ndevs;
    REQUIRE(plugin->net->makeVDevice, "%s cannot fuse devices", plugin->net->name);
    CHECK(plugin->net->makeVDevice(&plugin->dev, &members));
  }
  CHECK(plugin->net->getProperties(plugin->dev, &plugin->props));
}

void plugin_open(struct plugin *plugin) {
  plugin_load(plugin);
  plugin_init(plugin, host_logger);
}

void plugin_close(struct plugin *plugin) {
  CHECK(plugin->net->finalize(plugin->ctx));
  if (plugin->library) REQUIRE(!dlclose(plugin->library), "%s", dlerror());
}
