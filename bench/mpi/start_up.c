// Times a job from before MPI_Init to the end of its first all-to-all, and prints the seconds of
// each part. tools/mpi-compare runs it.
//
// The ranks must share one machine's clock, as simulated nodes do. The job starts when its first
// rank calls MPI_Init, and each part ends when its last rank has finished it.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "leave.h"

static double Now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

// Every pair of ranks exchanges a message. MPI_Alltoall might take Bruck's algorithm, in which a
// rank meets only a few others. This is the pairwise one: in step k, a rank sends k ranks up.
static void AllToAll(int rank, int ranks) {
  for (int step = 1; step < ranks; ++step) {
    const int to = (rank + step) % ranks, from = (rank + ranks - step) % ranks;
    const long long sent = (long long)rank * ranks + to;
    long long received = -1;
    MPI_Sendrecv(&sent, 1, MPI_LONG_LONG, to, 0, &received, 1, MPI_LONG_LONG, from, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (received == (long long)from * ranks + rank) continue;
    fprintf(stderr, "start_up: rank %d has a wrong message from rank %d\n", rank, from);
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
}

int main(int argc, char** argv) {
  enum { kStart, kInitialised, kFirst, kSecond, kMoments };
  // The start is negated, so that one maximum finds the earliest start and the latest ends.
  double own[kMoments] = {[kStart] = -Now()}, job[kMoments];
  int rank, ranks;
  MPI_Init(&argc, &argv);
  own[kInitialised] = Now();
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  AllToAll(rank, ranks);
  own[kFirst] = Now();
  AllToAll(rank, ranks);
  own[kSecond] = Now();
  MPI_Allreduce(own, job, kMoments, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  if (rank == 0) {
    printf("total %.6f\ninit %.6f\nalltoall %.6f\nsecond_alltoall %.6f\n",
           job[kFirst] + job[kStart], job[kInitialised] + job[kStart],
           job[kFirst] - job[kInitialised], job[kSecond] - job[kFirst]);
  }
  Leave();
}
