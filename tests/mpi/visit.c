/* Rank 0 exchanges a message with each rank of the job's second half, one after the other. */
#include <mpi.h>

int main(int argc, char** argv) {
  int rank, size, echo = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  for (int peer = size / 2; rank == 0 && peer < size; ++peer) {
    MPI_Send(&peer, 1, MPI_INT, peer, 0, MPI_COMM_WORLD);
    MPI_Recv(&echo, 1, MPI_INT, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (echo != -peer) MPI_Abort(MPI_COMM_WORLD, 1);
  }
  if (rank >= size / 2) {
    MPI_Recv(&echo, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    echo = echo == rank ? -rank : 0;
    MPI_Send(&echo, 1, MPI_INT, 0, 0, MPI_COMM_WORLD);
  }
  return MPI_Finalize();
}
