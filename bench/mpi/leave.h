// Ends a rank of a benchmark that also runs over verbs;ofi_rxm. In its XRC mode that provider
// aborts in MPI_Finalize, as docs/simulator.md explains. Open MPI accepts an exit without that call
// only with OMPI_MCA_orte_allowed_exit_without_sync, so that setting decides.

#ifndef BENCH_MPI_LEAVE_H_
#define BENCH_MPI_LEAVE_H_

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static inline _Noreturn void Leave(void) {
  fflush(stdout);
  if (getenv("OMPI_MCA_orte_allowed_exit_without_sync") == NULL) {
    MPI_Finalize();
    exit(0);
  }
  MPI_Barrier(MPI_COMM_WORLD);
  // A rank that has left the barrier may still have to move its last message on.
  for (const double end = MPI_Wtime() + 0.2; MPI_Wtime() < end; usleep(1000)) {
    int found;
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
  }
  _exit(0);
}

#endif  // BENCH_MPI_LEAVE_H_
