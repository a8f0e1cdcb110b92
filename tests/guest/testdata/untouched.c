// Loads the plugin named by the argument, and checks that the process is as it was.
#include <assert.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "../../../include/nccl_net.h"

int main(int argc, char **argv) {
  struct rlimit before, after;
  assert(argc == 2 && getrlimit(RLIMIT_NOFILE, &before) == 0 && before.rlim_max > 513);
  before.rlim_cur = 512;
  assert(setrlimit(RLIMIT_NOFILE, &before) == 0);

  void *library = dlopen(argv[1], RTLD_NOW);
  assert(library);
  ncclNet_v12_t *net = dlsym(library, "ncclNetPlugin_v12");
  // Any call waits for the Go runtime.
  void *context;
  assert(net->init(&context, 0, NULL, NULL, NULL) == ncclSuccess && net->finalize(context) == ncclSuccess);

  assert(getrlimit(RLIMIT_NOFILE, &after) == 0 && after.rlim_cur == before.rlim_cur && after.rlim_max == before.rlim_max);
  assert(strcmp(getenv("GOMEMLIMIT"), "4Gi") == 0 && strcmp(getenv("GODEBUG"), "cgocheck=2") == 0);
}
