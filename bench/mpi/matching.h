/* What matching.c needs of the interface that it measures. A process sends to itself, and each
 * message holds its tag. A failure ends the process. */
#ifndef BENCH_MPI_MATCHING_H_
#define BENCH_MPI_MATCHING_H_

enum { kLong = 100000 };

/* The buffer of each tag's receive. */
extern int inbox[kLong];

void Open(void);
void Send(int tag);
void Post(int tag);
/* For the only receive that has a message. */
void AwaitReceive(int tag);
void Close(void);

#endif /* BENCH_MPI_MATCHING_H_ */
