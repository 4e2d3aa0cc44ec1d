/* An MPI job that hangs or talks as a test wants it to. Each rank first prints "RANK PID".
 *
 *   chain   each rank receives from the next, and the last sleeps outside MPI
 *   cycle   each rank receives from the next, and the last from the first
 *   talk    ranks 0 and 1 pass 1000 bytes to and fro
 */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static char buffer[1000];

/* It naps between polls, to leave the cores to the daemons. */
static void Receive(int source) {
  MPI_Request request;
  MPI_Irecv(buffer, sizeof(buffer), MPI_CHAR, source, 0, MPI_COMM_WORLD, &request);
  for (int done = 0; !done; usleep(1000)) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
}

int main(int argc, char** argv) {
  int rank, size;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  MPI_Barrier(MPI_COMM_WORLD);
  printf("%d %d\n", rank, getpid());
  fflush(stdout);

  while (strcmp(argv[1], "talk") == 0) {
    if (rank == 1) Receive(0);
    MPI_Send(buffer, sizeof(buffer), MPI_CHAR, 1 - rank, 0, MPI_COMM_WORLD);
    if (rank == 0) Receive(1);
  }
  while (strcmp(argv[1], "chain") == 0 && rank == size - 1) pause();
  Receive((rank + 1) % size);
  return 1;
}
