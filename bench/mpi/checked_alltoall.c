/* checked_alltoall ROUNDS BYTES...: for each size, that many all-to-alls in which every word is
 * checked. Then every rank sends every other a run of messages under one tag, which must arrive in
 * order. Prints the seconds that all this took. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { kRunLength = 4 };

static int rank, size;

static uint32_t Word(int from, int to, int round, size_t index) {
  return (((uint32_t)from * 1021 + (uint32_t)to) * 1019 + (uint32_t)round) * 65521 + index;
}

static void Require(int holds, int from) {
  if (holds) return;
  fprintf(stderr, "rank %d got wrong data from rank %d\n", rank, from);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

static void AllToAll(int rounds, size_t words) {
  uint32_t* const out = calloc(2 * words * size, sizeof *out);
  uint32_t* const in = out + words * size;
  for (int round = 0; round < rounds; ++round) {
    for (size_t i = 0; i < words * size; ++i)
      out[i] = Word(rank, (int)(i / words), round, i % words);
    MPI_Alltoall(out, (int)words, MPI_UINT32_T, in, (int)words, MPI_UINT32_T, MPI_COMM_WORLD);
    for (size_t i = 0; i < words * size; ++i) {
      Require(in[i] == Word((int)(i / words), rank, round, i % words), (int)(i / words));
    }
  }
  free(out);
}

static void SendRuns(void) {
  for (int step = 0; step < kRunLength * size; ++step) {
    const uint32_t word = Word(rank, (rank + step) % size, step / size, 0);
    MPI_Bsend(&word, 1, MPI_UINT32_T, (rank + step) % size, 0, MPI_COMM_WORLD);
  }
  for (int step = 0; step < kRunLength * size; ++step) {
    uint32_t word = 0;
    MPI_Recv(&word, 1, MPI_UINT32_T, step % size, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    Require(word == Word(step % size, rank, step / size, 0), step % size);
  }
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  int buffer_bytes = kRunLength * size * (MPI_BSEND_OVERHEAD + 64);
  void* buffer = malloc(buffer_bytes);
  MPI_Buffer_attach(buffer, buffer_bytes);

  const double start = MPI_Wtime();
  for (int i = 2; i < argc; ++i) AllToAll(atoi(argv[1]), atoi(argv[i]) / sizeof(uint32_t));
  SendRuns();
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == 0) printf("%.4f\n", MPI_Wtime() - start);

  MPI_Buffer_detach(&buffer, &buffer_bytes);
  free(buffer);
  return MPI_Finalize();
}
