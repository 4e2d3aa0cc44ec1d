/* matching.h over MPI. */
#include <mpi.h>
#include <stddef.h>

#include "matching.h"

static MPI_Request requests[kLong];

void Open(void) { MPI_Init(NULL, NULL); }
void Send(int tag) { MPI_Send(&tag, 1, MPI_INT, 0, tag, MPI_COMM_WORLD); }
void Post(int tag) { MPI_Irecv(&inbox[tag], 1, MPI_INT, 0, tag, MPI_COMM_WORLD, &requests[tag]); }
void AwaitReceive(int tag) { MPI_Wait(&requests[tag], MPI_STATUS_IGNORE); }
void Close(void) { MPI_Finalize(); }
