// Times MPI between two ranks, and prints one figure a line. tools/mpi-compare runs it.
//
//   point_to_point SECONDS [latency|rate|64k|1m]...
//
// Each measure runs in batches for SECONDS, and gives the median batch, so that a rank that loses
// its core now and then does not decide the figure. The methods are those of OSU's osu_latency,
// osu_mbw_mr and osu_bw.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "leave.h"

enum { kWindow = 64, kLargest = 1 << 20, kMostBatches = 1 << 16, kWarmUpBatches = 3 };

static int rank;
static char* buffer;

// Gives the number of messages, each of which waits for the one before.
static int PingPong(int size, int rounds) {
  for (int round = 0; round < rounds; ++round) {
    if (rank == 0) MPI_Send(buffer, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    MPI_Recv(buffer + kLargest, size, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(buffer, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
  }
  return 2 * rounds;
}

// Gives the number of messages, which go one way in windows. Each window is acknowledged.
static int Stream(int size, int rounds) {
  MPI_Request requests[kWindow];
  for (int round = 0; round < rounds; ++round) {
    for (int index = 0; index < kWindow; ++index) {
      if (rank == 0) {
        MPI_Isend(buffer, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[index]);
      } else {
        MPI_Irecv(buffer + kLargest, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[index]);
      }
    }
    MPI_Waitall(kWindow, requests, MPI_STATUSES_IGNORE);
    if (rank == 0) {
      MPI_Recv(NULL, 0, MPI_BYTE, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    } else {
      MPI_Send(NULL, 0, MPI_BYTE, 0, 1, MPI_COMM_WORLD);
    }
  }
  return kWindow * rounds;
}

static const struct Measure {
  const char* name;
  int (*batch)(int size, int rounds);
  int size;
  int rounds;
} kMeasures[] = {{"latency", PingPong, 8, 200},
                 {"rate", Stream, 8, 10},
                 {"64k", Stream, 64 << 10, 1},
                 {"1m", Stream, kLargest, 1}};

static int CompareTimes(const void* a, const void* b) {
  return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b);
}

// Seconds for each message.
static double Time(const struct Measure* measure, double seconds) {
  static double times[kMostBatches];
  memset(buffer, 1 + rank, kLargest);
  memset(buffer + kLargest, 0, kLargest);
  for (int batch = 0; batch < kWarmUpBatches; ++batch)
    measure->batch(measure->size, measure->rounds);
  const double end = MPI_Wtime() + seconds;
  int count = 0;
  for (int more = 1; more;) {
    const double start = MPI_Wtime();
    const int messages = measure->batch(measure->size, measure->rounds);
    times[count++] = (MPI_Wtime() - start) / messages;
    more = count < kMostBatches && MPI_Wtime() < end;
    MPI_Bcast(&more, 1, MPI_INT, 0, MPI_COMM_WORLD);
  }
  for (int index = 0; rank == 1 && index < measure->size; ++index) {
    if (buffer[kLargest + index] == 1) continue;
    fprintf(stderr, "point_to_point: byte %d of a message is wrong\n", index);
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  qsort(times, count, sizeof(*times), CompareTimes);
  return times[count / 2];
}

int main(int argc, char** argv) {
  int ranks;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  buffer = aligned_alloc(4096, 2 * kLargest);
  if (ranks != 2 || argc < 3 || buffer == NULL) {
    fputs("usage, with two ranks: point_to_point SECONDS [latency|rate|64k|1m]...\n", stderr);
    MPI_Abort(MPI_COMM_WORLD, 2);
  }
  for (int word = 2; word < argc; ++word) {
    const struct Measure *measure = kMeasures, *end = kMeasures + sizeof(kMeasures) / sizeof(*end);
    while (measure < end && strcmp(measure->name, argv[word]) != 0) ++measure;
    if (measure == end) {
      fprintf(stderr, "point_to_point: there is no measure '%s'\n", argv[word]);
      MPI_Abort(MPI_COMM_WORLD, 2);
    }
    const double each = Time(measure, atof(argv[1]));
    if (rank == 0) printf("%s %.9g\n", measure->name, each);
  }
  Leave();
}
