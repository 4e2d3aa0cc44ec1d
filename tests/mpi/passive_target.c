// Rank 0 uses the window of the last rank, which makes no MPI call meanwhile. It learns of the end
// by a signal, so the two must be on one machine. check_runner.h says how the program is run.

#include <signal.h>
#include <stdint.h>
#include <unistd.h>

#include "check_runner.h"

enum { kRepeats = 101, kLength = 100000 };

static volatile sig_atomic_t released;

static void Release(int number) { released = number; }

// Returns the target's process id.
static pid_t MeetTarget(void) {
  int pid = getpid();
  released = 0;
  signal(SIGCONT, Release);
  MPI_Bcast(&pid, 1, MPI_INT, size - 1, world);
  MPI_Barrier(world);
  return pid;
}

static int CompareTimes(const void* a, const void* b) {
  return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b);
}

// Times a lock, a fetch-and-add and an unlock, while the target computes.
static void TimeLocks(int assertion) {
  const int target = size - 1;
  const int64_t one = 1;
  int64_t *counter, fetched;
  double times[kRepeats];
  MPI_Win window;
  MPI_Info hints = MakeAtomicsHints();
  MPI_Win_allocate(2 * sizeof(int64_t), 1, hints, world, &counter, &window);
  MPI_Info_free(&hints);
  *counter = 0;
  const pid_t pid = MeetTarget();
  while (rank == target && !released) continue;
  if (rank == 0) {
    for (int i = 0; i < kRepeats; ++i) {
      // The target's provider goes back to sleep, as it would between a real program's calls.
      usleep(2000);
      const double start = MPI_Wtime();
      MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, assertion, window);
      MPI_Fetch_and_op(&one, &fetched, MPI_INT64_T, target, 0, MPI_SUM, window);
      MPI_Win_unlock(target, window);
      times[i] = 1000 * (MPI_Wtime() - start);
      REQUIRE(fetched == i);
    }
    kill(pid, SIGCONT);
    const double first = times[0];  // It includes connecting.
    qsort(times + 1, kRepeats - 1, sizeof(double), CompareTimes);
    printf("first %.3f ms, then median %.3f ms, slowest %.3f ms\n", first, times[kRepeats / 2],
           times[kRepeats - 1]);
  }
  MPI_Barrier(world);
  REQUIRE(rank != target || *counter == kRepeats);
  MPI_Win_free(&window);
}

static void Lock(void) { TimeLocks(0); }

static void UncheckedLock(void) { TimeLocks(MPI_MODE_NOCHECK); }

static void WaitUntilStopped(pid_t pid) {
  char path[64], state = 0;
  sprintf(path, "/proc/%d/stat", pid);
  while (state != 'T') {
    FILE* file = fopen(path, "r");
    REQUIRE(file != NULL && fscanf(file, "%*d (%*[^)]) %c", &state) == 1);
    fclose(file);
    usleep(1000);
  }
}

static void PutAndGet(MPI_Win window, int length, int seed) {
  int *out = Make(length, seed), *in = Allocate(length);
  MPI_Put(out, length, MPI_INT, size - 1, 0, length, MPI_INT, window);
  MPI_Win_flush(size - 1, window);
  MPI_Get(in, length, MPI_INT, size - 1, 0, length, MPI_INT, window);
  MPI_Win_flush(size - 1, window);
  Verify(in, length, seed);
  free(out);
  free(in);
}

// No thread of the target runs, so only its adapter can serve the puts and gets.
static void Stopped(void) {
  int* memory;
  MPI_Win window;
  MPI_Win_allocate(kLength * sizeof(int), 1, MPI_INFO_NULL, world, &memory, &window);
  MPI_Win_lock_all(0, window);
  // The first access may need the target: for MPI's lock, or for the provider to learn the keys.
  if (rank == 0) PutAndGet(window, kLength, 1);
  const pid_t pid = MeetTarget();
  if (rank == 0) {
    kill(pid, SIGSTOP);
    WaitUntilStopped(pid);
    PutAndGet(window, 1, 2);
    PutAndGet(window, kLength, 3);
    kill(pid, SIGCONT);
  }
  MPI_Win_unlock_all(window);
  MPI_Barrier(world);
  if (rank == size - 1) Verify(memory, kLength, 3);
  MPI_Win_free(&window);
}

// A dynamic window that was made before must not change how this one is served.
static void StoppedBesideDynamic(void) {
  MPI_Win dynamic;
  MPI_Win_create_dynamic(MPI_INFO_NULL, world, &dynamic);
  Stopped();
  MPI_Win_free(&dynamic);
}

int main(int argc, char** argv) {
  static const struct Check kChecks[] = {{"lock", Lock},
                                         {"unchecked-lock", UncheckedLock},
                                         {"stopped", Stopped},
                                         {"stopped-beside-dynamic", StoppedBesideDynamic}};
  return RunChecks(argc, argv, kChecks, COUNT(kChecks));
}
