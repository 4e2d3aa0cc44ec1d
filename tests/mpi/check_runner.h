// What the MPI check programs share. Each of a program's arguments names a check, which every rank
// runs; rank 0 then prints "NAME ok". A wrong result aborts the job.

#ifndef TESTS_MPI_CHECK_RUNNER_H_
#define TESTS_MPI_CHECK_RUNNER_H_

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define REQUIRE(condition)                                                              \
  do {                                                                                  \
    if (!(condition)) {                                                                 \
      fprintf(stderr, "rank %d, %s:%d: %s does not hold%s\n", rank, __FILE__, __LINE__, \
              #condition, current_case);                                                \
      MPI_Abort(MPI_COMM_WORLD, 1);                                                     \
    }                                                                                   \
  } while (0)

struct Check {
  const char* name;
  void (*run)(void);
};

static const MPI_Comm world = MPI_COMM_WORLD;
static int rank, size, left, right;
// A check that loops over cases names the current one here, for the report of a failure.
static char current_case[128];

static inline int* Allocate(int length) {
  int* values = calloc(length + 1, sizeof(int));
  REQUIRE(values != NULL);
  return values;
}

static inline int* Make(int length, int seed) {
  int* values = Allocate(length);
  for (int i = 0; i < length; ++i) values[i] = seed * 7919 + i;
  return values;
}

static inline void Verify(const int* values, int length, int seed) {
  for (int i = 0; i < length; ++i) REQUIRE(values[i] == seed * 7919 + i);
}

// MPICH and Intel MPI use a provider's atomics only with these hints. The caller frees them.
static inline MPI_Info MakeAtomicsHints(void) {
  MPI_Info hints;
  MPI_Info_create(&hints);
  MPI_Info_set(hints, "disable_shm_accumulate", "true");
  MPI_Info_set(hints, "accumulate_ops", "same_op");
  return hints;
}

// The whole of main. It asks for MPI_THREAD_MULTIPLE if one of the checks is named "threads".
static inline int RunChecks(int argc, char** argv, const struct Check* checks, int count) {
  int wanted = MPI_THREAD_SINGLE, provided;
  for (int i = 1; i < argc; ++i) {
    if (strcmp(argv[i], "threads") == 0) wanted = MPI_THREAD_MULTIPLE;
  }
  MPI_Init_thread(&argc, &argv, wanted, &provided);
  MPI_Comm_rank(world, &rank);
  MPI_Comm_size(world, &size);
  REQUIRE(provided >= wanted);
  left = (rank + size - 1) % size;
  right = (rank + 1) % size;
  setlinebuf(stdout);
  for (int i = 1; i < argc; ++i) {
    int check = 0;
    while (check < count && strcmp(checks[check].name, argv[i]) != 0) ++check;
    REQUIRE(check < count);
    checks[check].run();
    current_case[0] = '\0';
    MPI_Barrier(world);
    if (rank == 0) printf("%s ok\n", argv[i]);
  }
  MPI_Finalize();
  return 0;
}

#endif  // TESTS_MPI_CHECK_RUNNER_H_
