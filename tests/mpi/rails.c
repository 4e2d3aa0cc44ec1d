// Each rank of the job's first half sends to its counterpart in the second half, which checks that
// every message arrives once, in order and whole.
//
//   rails SIZE COUNT      A tenth as many messages to warm up, and then COUNT of SIZE bytes. Rank 0
//                         prints their rate.
//   rails SIZE STOP_FILE  Rounds of small messages and one of SIZE bytes, until the file exists.
//   Rank
//                         0 prints "round" now and then, and at the end its longest round.

#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { kWindow = 8, kWordsPerMark = 512 };

static int rank, partner, sends;
static uint64_t next_number;
static uint64_t* buffers[kWindow];

// Idle ranks call this, in MPI and in the provider. Sleeping leaves the cores to the daemons.
int sched_yield(void) { return usleep(50); }

// A mark in each page and at the end, so that checking costs far less than sending.
static void VisitMarks(uint64_t* words, int count, uint64_t number) {
  for (int i = count - 1; i >= 0; i -= kWordsPerMark) {
    const uint64_t mark = number << 32 | (uint64_t)i;
    if (sends) words[i] = mark;
    if (words[i] == mark) continue;
    fprintf(stderr, "rank %d: message %lu has %lx at word %d\n", rank, number, words[i], i);
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
}

static void MoveWindow(const int* sizes, int count) {
  MPI_Request requests[kWindow];
  for (int i = 0; i < count; ++i) {
    if (sends) {
      VisitMarks(buffers[i], sizes[i] / 8, next_number + i);
      MPI_Isend(buffers[i], sizes[i], MPI_BYTE, partner, 0, MPI_COMM_WORLD, &requests[i]);
    } else {
      MPI_Irecv(buffers[i], sizes[i], MPI_BYTE, partner, 0, MPI_COMM_WORLD, &requests[i]);
    }
  }
  for (int i = 0; i < count; ++i) {
    MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    if (!sends) VisitMarks(buffers[i], sizes[i] / 8, next_number + i);
  }
  next_number += count;
}

static void MoveMessages(int size, int count) {
  int sizes[kWindow];
  for (int i = 0; i < kWindow; ++i) sizes[i] = size;
  for (; count > 0; count -= kWindow) MoveWindow(sizes, count < kWindow ? count : kWindow);
}

static void MeasureRate(int size, int count) {
  MoveMessages(size, count / 10);
  const double start = MPI_Wtime();
  MoveMessages(size, count);
  if (rank == 0) printf("%.0f MB/s\n", (double)size * count / (MPI_Wtime() - start) / 1e6);
}

static void RunRounds(int size, const char* stop_file) {
  const int sizes[kWindow] = {8, 2000, 8, size, 16000, 8, 8, 104};
  double longest = 0, printed_at = 0;
  for (int stop = 0, round = 0; !stop; ++round) {
    const double start = MPI_Wtime();
    MoveWindow(sizes, kWindow);
    stop = access(stop_file, F_OK) == 0;
    MPI_Allreduce(MPI_IN_PLACE, &stop, 1, MPI_INT, MPI_LOR, MPI_COMM_WORLD);
    const double end = MPI_Wtime();
    if (round != 0 && end - start > longest) longest = end - start;
    if (rank == 0 && (round == 0 || end - printed_at > 0.02)) {
      puts("round");
      printed_at = end;
    }
    usleep(1000);
  }
  if (rank == 0) printf("longest round: %.0f ms\n", longest * 1e3);
}

int main(int argc, char** argv) {
  if (argc != 3) return fputs("usage: rails SIZE COUNT|STOP_FILE\n", stderr), 2;
  const int size = atoi(argv[1]), count = atoi(argv[2]);
  int ranks;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  setlinebuf(stdout);
  sends = rank < ranks / 2;
  partner = (rank + ranks / 2) % ranks;
  for (int i = 0; i < kWindow; ++i) buffers[i] = calloc(1, size > 16000 ? size : 16000);
  if (count > 0) {
    MeasureRate(size, count);
  } else {
    RunRounds(size, argv[2]);
  }
  MPI_Finalize();
  return 0;
}
