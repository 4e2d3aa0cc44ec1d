// flow CHECK: rank 1 sends more than rank 0 wants to hold. Rank 0 prints what it saw.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD

static int rank;

static void require(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "flow: %s\n", what);
  MPI_Abort(WORLD, 1);
}

static long resident_mib(void) {
  long mapped = 0, resident = 0;
  FILE* file = fopen("/proc/self/statm", "r");
  require(file != NULL && fscanf(file, "%ld %ld", &mapped, &resident) == 2, "read statm");
  fclose(file);
  return resident * getpagesize() >> 20;
}

static void fill(int* words, int count, int number) {
  for (int i = 0; i < count; ++i) words[i] = number + i;
}

static void check(const int* words, int count, int number) {
  for (int i = 0; i < count; ++i) require(words[i] == number + i, "wrong data");
}

// 200 MB arrive while rank 0 stays out of MPI, until it has stopped growing.
static void flood(int words, int blocking) {
  const int count = (200 << 20) / (words * (int)sizeof(int));
  if (rank == 1) {
    int* data = malloc(sizeof(int) * words * (blocking ? 1 : count));
    MPI_Request* requests = malloc(sizeof(MPI_Request) * count);
    for (int i = 0; i < count; ++i) {
      int* message = data + (blocking ? 0 : (size_t)i * words);
      fill(message, words, i);
      if (blocking) {
        MPI_Send(message, words, MPI_INT, 0, 0, WORLD);
      } else {
        MPI_Isend(message, words, MPI_INT, 0, 0, WORLD, &requests[i]);
      }
    }
    if (!blocking) MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    return;
  }
  const long before = resident_mib();
  long peak = 0;
  for (long last = -1; peak < 16 || peak != last; usleep(300000)) {
    last = peak;
    peak = resident_mib() - before;
  }
  int* message = malloc(sizeof(int) * words);
  for (int i = 0; i < count; ++i) {
    MPI_Recv(message, words, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
    check(message, words, i);
  }
  for (int i = 0, found; i < 100; ++i) MPI_Iprobe(1, 0, WORLD, &found, MPI_STATUS_IGNORE);
  printf("%ld %ld\n", peak, resident_mib() - before);
}

// The receiver asks for the last message first. Injects, eager sizes and large ones take turns.
static void backwards(void) {
  enum { kCount = 900, kLongest = 10000 };
  static const int kWords[] = {200, 3000, kLongest};
  static int data[kCount][kLongest];
  MPI_Request requests[kCount];
  for (int i = 0; i < kCount; ++i) {
    if (rank == 1) {
      fill(data[i], kWords[i % 3], i);
      MPI_Isend(data[i], kWords[i % 3], MPI_INT, 0, i, WORLD, &requests[i]);
    } else {
      const int tag = kCount - 1 - i;
      MPI_Recv(data[0], kLongest, MPI_INT, 1, tag, WORLD, MPI_STATUS_IGNORE);
      check(data[0], kWords[tag % 3], tag);
    }
  }
  if (rank == 1) MPI_Waitall(kCount, requests, MPI_STATUSES_IGNORE);
}

static void synchronous(void) {
  enum { kCount = 30000 };
  static int data[kCount];
  static MPI_Request requests[kCount];
  if (rank == 1) fill(data, kCount, 7);
  for (int i = 0; i < kCount; ++i) {
    if (rank == 1) {
      MPI_Issend(&data[i], 1, MPI_INT, 0, 0, WORLD, &requests[i]);
    } else {
      MPI_Irecv(&data[i], 1, MPI_INT, 1, 0, WORLD, &requests[i]);
    }
  }
  MPI_Waitall(kCount, requests, MPI_STATUSES_IGNORE);
  check(data, kCount, 7);
}

// A message of many pieces arrives while its sender stays out of MPI, until a file appears.
static void computing(void) {
  enum { kWords = 6 << 20 };
  int* data = malloc(sizeof(int) * kWords);
  if (rank == 1) {
    MPI_Request request;
    fill(data, kWords, 3);
    MPI_Isend(data, kWords, MPI_INT, 0, 0, WORLD, &request);
    while (access("received", F_OK) != 0) usleep(10000);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
  } else {
    MPI_Recv(data, kWords, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
    check(data, kWords, 3);
    require(fopen("received", "w") != NULL, "make a file");
  }
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(WORLD, &rank);
  MPI_Barrier(WORLD);
  const char* name = argc == 2 ? argv[1] : "";
  if (strcmp(name, "send-flood") == 0) {
    flood(2048, 1);
  } else if (strcmp(name, "isend-flood") == 0) {
    flood(4096, 0);
  } else if (strcmp(name, "backwards") == 0) {
    backwards();
  } else if (strcmp(name, "synchronous") == 0) {
    synchronous();
  } else {
    require(strcmp(name, "computing") == 0, "no such check");
    computing();
  }
  MPI_Barrier(WORLD);
  if (rank == 0) puts("ok");
  return MPI_Finalize();
}
