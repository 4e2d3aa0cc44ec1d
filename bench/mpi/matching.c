/* Times a match in a queue of 1,000 and in one of 100,000, for posted receives and for unexpected
 * messages, with exact source and tag. One rank sends to itself. Prints JSON. */
#include "matching.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { kShort = 1000, kSteps = 200000, kRounds = 9 };

int inbox[kLong];

static double Seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static void Finish(int tag) {
  AwaitReceive(tag);
  if (inbox[tag] != tag) {
    fprintf(stderr, "the receive for tag %d got the message with tag %d\n", tag, inbox[tag]);
    exit(1);
  }
  inbox[tag] = -1;
}

/* In these two, `fill` puts a tag into the queue, and `match` comes with its counterpart. They give
 * the nanoseconds for one of each. This one fills the queue, and empties it from its far end. */
static double TimeNewestFirst(int length, void (*fill)(int), void (*match)(int)) {
  const double start = Seconds();
  for (int pass = 0; pass < kSteps / length; ++pass) {
    for (int tag = 0; tag < length; ++tag) fill(tag);
    for (int tag = length - 1; tag >= 0; --tag) {
      match(tag);
      Finish(tag);
    }
  }
  return (Seconds() - start) / kSteps * 1e9;
}

/* This matches a random tag and puts it back, which is the worst case for the caches. */
static double TimeAtRandom(int length, void (*fill)(int), void (*match)(int)) {
  for (int tag = 0; tag < length; ++tag) fill(tag);
  double start = 0;
  /* The first steps are not timed: they deliver the messages, and shuffle the queue. */
  for (int step = -kSteps; step < kSteps; ++step) {
    if (step == 0) start = Seconds();
    const int tag = (int)(random() % length);
    match(tag);
    Finish(tag);
    fill(tag);
  }
  const double seconds = Seconds() - start;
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

int main(void) {
  Open();
  puts("{");
  Measure("posted_newest_first", TimeNewestFirst, Post, Send, ",");
  Measure("posted_at_random", TimeAtRandom, Post, Send, ",");
  Measure("unexpected_newest_first", TimeNewestFirst, Send, Post, ",");
  Measure("unexpected_at_random", TimeAtRandom, Send, Post, "");
  puts("}");
  Close();
}
