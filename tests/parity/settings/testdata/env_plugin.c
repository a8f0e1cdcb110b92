// An environment plugin for NCCL that sets one variable, hides another and passes on the rest.
#include <stdlib.h>
#include <string.h>

static int succeed(void) { return 0; }

static const char *get(const char *name) {
  if (strcmp(name, "NCCL_IB_TC") == 0) return "106";
  return strcmp(name, "NCCL_IB_SL") == 0 ? NULL : getenv(name);
}

const struct {
  const char *name;
  int (*init)(void), (*finalize)(void);
  const char *(*get)(const char *name);
} ncclEnvPlugin_v1 = {"site", succeed, succeed, get};
