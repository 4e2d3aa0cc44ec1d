// Rank 0 sends rank 1 one large message, which rank 1 checks. The arguments are the kind of the
// send buffer, "heap" or "file" (a read-only shared mapping), and its size in bytes.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static void Require(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "send_buffer: %s\n", what);
  MPI_Abort(MPI_COMM_WORLD, 2);
}

static const char* MapCopy(const char* bytes, int size) {
  FILE* file = tmpfile();
  Require(file && fwrite(bytes, size, 1, file) == 1 && fflush(file) == 0, "cannot write a file");
  const char* mapping = mmap(NULL, size, PROT_READ, MAP_SHARED, fileno(file), 0);
  Require(mapping != MAP_FAILED, "cannot map the file");
  return mapping;
}

int main(int argc, char** argv) {
  int rank;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  Require(argc == 3, "usage: send_buffer heap|file BYTES");
  const int size = atoi(argv[2]);
  char *expected = malloc(size), *received = calloc(size, 1);
  Require(expected && received, "out of memory");
  for (int i = 0; i < size; ++i) expected[i] = (char)(i % 251);

  // Shows that a failure after this line is the large message's.
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == 0) {
    const char* buffer = strcmp(argv[1], "file") == 0 ? MapCopy(expected, size) : expected;
    puts("sending");
    fflush(stdout);
    MPI_Send(buffer, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
  } else {
    MPI_Recv(received, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    Require(memcmp(received, expected, size) == 0, "wrong data");
    puts("received");
  }
  MPI_Finalize();
  return 0;
}
