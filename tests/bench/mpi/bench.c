// The operations of keel bench in Open MPI, for two or more ranks under mpirun:
//
//   mpi-bench alltoall|put BYTES ITERATIONS WARMUP
//
// It prints the mean time over the ranks as "time_us VALUE", and fails if any byte has arrived wrong.
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The window has a page for the signal, and then the buffer that takes the result.
enum { HEADER = 4096 };

static int rank, ranks, bytes;
static unsigned char *source, *result;
static MPI_Win window;
static uint64_t *signal_word, signals;

static void alltoall(void) {
  MPI_Alltoall(source, bytes / ranks, MPI_BYTE, result, bytes / ranks, MPI_BYTE, MPI_COMM_WORLD);
}

// MPI orders no addition behind a put, so the first flush is what makes the signal vouch for the data.
static void put_with_signal(void) {
  static const uint64_t one = 1;
  int next = (rank + 1) % ranks;
  MPI_Put(source, bytes, MPI_BYTE, next, HEADER, bytes, MPI_BYTE, window);
  MPI_Win_flush(next, window);
  MPI_Accumulate(&one, 1, MPI_UINT64_T, next, 0, 1, MPI_UINT64_T, MPI_SUM, window);
  MPI_Win_flush(next, window);
  signals++;
  // On TCP a target applies operations only inside its calls.
  while (__atomic_load_n(signal_word, __ATOMIC_ACQUIRE) < signals) {
    int found;
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
  }
}

static unsigned char value(int owner, int position) { return (unsigned char)(owner * 37 + position * 7 + position / 256 + 1); }

static int count_wrong(void (*step)(void)) {
  int wrong = 0;
  int block = bytes / ranks;
  for (int i = 0; i < block * ranks; i++) {
    unsigned char want = step == alltoall ? value(i / block, rank * block + i % block) : value((rank + ranks - 1) % ranks, i);
    wrong += result[i] != want;
  }
  return wrong;
}

static double repeat(void (*step)(void), int times) {
  MPI_Barrier(MPI_COMM_WORLD);
  double start = MPI_Wtime();
  for (int i = 0; i < times; i++) step();
  return MPI_Wtime() - start;
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  if (argc != 5 || atoi(argv[2]) < ranks || atoi(argv[3]) < 1 || (strcmp(argv[1], "alltoall") && strcmp(argv[1], "put"))) {
    fprintf(stderr, "usage: %s alltoall|put BYTES ITERATIONS WARMUP\n", argv[0]);
    MPI_Abort(MPI_COMM_WORLD, 2);
  }
  void (*step)(void) = strcmp(argv[1], "put") ? alltoall : put_with_signal;
  bytes = atoi(argv[2]);
  int iterations = atoi(argv[3]);
  unsigned char *arena;
  MPI_Alloc_mem(HEADER + 2 * (MPI_Aint)bytes, MPI_INFO_NULL, &arena);
  memset(arena, 0, HEADER + 2 * (size_t)bytes);
  signal_word = (uint64_t *)arena;
  result = arena + HEADER;
  source = result + bytes;
  for (int i = 0; i < bytes; i++) source[i] = value(rank, i);
  if (step == put_with_signal) {
    MPI_Win_create(arena, HEADER + bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_lock_all(0, window);
  }

  repeat(step, atoi(argv[4]));
  double mine = repeat(step, iterations) * 1e6 / iterations / ranks;
  double mean;
  MPI_Allreduce(&mine, &mean, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  int wrong = count_wrong(step);
  if (wrong) fprintf(stderr, "rank %d: %d bytes have arrived wrong\n", rank, wrong);
  if (rank == 0) printf("time_us %f\n", mean);

  if (step == put_with_signal) {
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
  }
  MPI_Free_mem(arena);
  MPI_Finalize();
  return wrong != 0;
}
