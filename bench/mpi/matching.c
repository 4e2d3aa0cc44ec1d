/* Times a match in a queue of 1,000 and in one of 100,000, for posted receives and for unexpected
 * messages, with exact source and tag. One rank sends to itself. Prints JSON. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { kShort = 1000, kLong = 100000, kSteps = 200000, kRounds = 9 };

static MPI_Request requests[kLong];
static int inbox[kLong];

static void Send(int tag) { MPI_Send(&tag, 1, MPI_INT, 0, tag, MPI_COMM_WORLD); }
static void Post(int tag) {
  MPI_Irecv(&inbox[tag], 1, MPI_INT, 0, tag, MPI_COMM_WORLD, &requests[tag]);
}
static void Finish(int tag) {
  MPI_Wait(&requests[tag], MPI_STATUS_IGNORE);
  if (inbox[tag] != tag) MPI_Abort(MPI_COMM_WORLD, 1);
  inbox[tag] = -1;
}

/* In these two, `fill` puts a tag into the queue, and `match` comes with its counterpart. They give
 * the nanoseconds for one of each. This one fills the queue, and empties it from its far end. */
static double TimeNewestFirst(int length, void (*fill)(int), void (*match)(int)) {
  const double start = MPI_Wtime();
  for (int pass = 0; pass < kSteps / length; ++pass) {
    for (int tag = 0; tag < length; ++tag) fill(tag);
    for (int tag = length - 1; tag >= 0; --tag) {
      match(tag);
      Finish(tag);
    }
  }
  return (MPI_Wtime() - start) / kSteps * 1e9;
}

/* This matches a random tag and puts it back, which is the worst case for the caches. */
static double TimeAtRandom(int length, void (*fill)(int), void (*match)(int)) {
  for (int tag = 0; tag < length; ++tag) fill(tag);
  double start = 0;
  /* The first steps are not timed: they deliver the messages, and shuffle the queue. */
  for (int step = -kSteps; step < kSteps; ++step) {
    if (step == 0) start = MPI_Wtime();
    const int tag = (int)(random() % length);
    match(tag);
    Finish(tag);
    fill(tag);
  }
  const double seconds = MPI_Wtime() - start;
  for (int tag = 0; tag < length; ++tag) {
    match(tag);
    Finish(tag);
  }
  return seconds / kSteps * 1e9;
}

static int Compare(const void* a, const void* b) {
  return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b);
}

static void PrintSpread(const char* queue, const char* key, double* values, const char* end) {
  qsort(values, kRounds, sizeof *values, Compare);
  printf("  \"%s_%s\": {\"median\": %.2f, \"min\": %.2f, \"max\": %.2f}%s\n", queue, key,
         values[kRounds / 2], values[0], values[kRounds - 1], end);
}

static void Measure(const char* queue, double (*time)(int, void (*)(int), void (*)(int)),
                    void (*fill)(int), void (*match)(int), const char* end) {
  double few[kRounds], many[kRounds], ratios[kRounds];
  for (int round = 0; round < kRounds; ++round) {
    few[round] = time(kShort, fill, match);
    many[round] = time(kLong, fill, match);
    ratios[round] = many[round] / few[round];
  }
  PrintSpread(queue, "1000_ns", few, ",");
  PrintSpread(queue, "100000_ns", many, ",");
  PrintSpread(queue, "ratio", ratios, end);
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  puts("{");
  Measure("posted_newest_first", TimeNewestFirst, Post, Send, ",");
  Measure("posted_at_random", TimeAtRandom, Post, Send, ",");
  Measure("unexpected_newest_first", TimeNewestFirst, Send, Post, ",");
  Measure("unexpected_at_random", TimeAtRandom, Send, Post, "");
  puts("}");
  return MPI_Finalize();
}
