// Has a real libnccl choose its plugins for a communicator, twice, and prints what it chose.
// The COMM_ macros are the size and member offsets of NCCL's private ncclComm.
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "../builtin/builtin.h"
#include "nccl_net.h"
#include "nccl_rma.h"

#define MEMBER(Type, offset) (*(Type *)(comm + (offset)))

static struct builtin *nccl;
static char error[BUILTIN_ERROR_SIZE];

static void *need(void *pointer) {
  if (pointer) return pointer;
  fprintf(stderr, "loader: %s\n", error);
  exit(1);
}

static void run(const char *function, char *comm) {
  ncclResult_t (*call)(char *) = need(builtin_symbol(nccl, function, error));
  ncclResult_t result = call(comm);
  if (result == ncclSuccess) return;
  fprintf(stderr, "loader: %s gave %d\n", function, result);
  exit(1);
}

int main(int argc, char **argv) {
  nccl = need(builtin_open(argv[1], error));
  need(builtin_net_socket(nccl, error));  // lets NCCL fall back on its sockets without a GPU

  // NCCL closes the plugin with its last communicator, and opens it again for the next.
  for (int life = 0; life < 2; life++) {
    char *comm = need(calloc(1, COMM_SIZE));
    MEMBER(int, COMM_TRAFFIC_CLASS) = INT_MIN;  // NCCL's "not configured"
    run("_Z11ncclNetInitP8ncclComm", comm);
    run("_Z11ncclRmaInitP8ncclComm", comm);

    const ncclNet_v12_t *net = MEMBER(ncclNet_v12_t *, COMM_NET);
    const ncclRma_v16_t *rma = MEMBER(ncclRma_v16_t *, COMM_RMA);
    printf("chose net %s v%d, RMA %s v%d\n", net->name, MEMBER(int, COMM_NET_VERSION), rma ? rma->name : "none",
           MEMBER(int, COMM_RMA_VERSION));

    run("_Z15ncclNetFinalizeP8ncclComm", comm);
    run("_Z15ncclRmaFinalizeP8ncclComm", comm);
    free(comm);
  }
  return 0;
}
