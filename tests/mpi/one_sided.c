// Checks an MPI's one-sided calls. check_runner.h says how it is run.

#include <complex.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdint.h>
#include <sys/socket.h>
#include <unistd.h>

#include "check_runner.h"

enum Flavor { kCreated, kAllocated, kDynamic, kShared };
enum Sync { kFence, kPostStart, kLock, kLockAll, kSyncs };

// Zeroed memory on each rank of a communicator. Displacements are in bytes.
struct Window {
  MPI_Win handle;
  MPI_Comm comm;
  enum Flavor flavor;
  int rank, left, right;  // In `comm`.
  void* memory;
  MPI_Aint* starts;  // For each rank, the displacement of its first byte.
};

static int IsIntelMpi(void) {
  char version[MPI_MAX_LIBRARY_VERSION_STRING];
  int length;
  MPI_Get_library_version(version, &length);
  return strstr(version, "Intel") != NULL;
}

static struct Window OpenWindow(MPI_Comm comm, enum Flavor flavor, MPI_Aint bytes) {
  struct Window window = {.comm = comm, .flavor = flavor};
  MPI_Info hints = MakeAtomicsHints();
  int members;
  // With it, Intel MPI 2021.17 takes large accumulates past the end of the window.
  if (IsIntelMpi()) MPI_Info_delete(hints, "disable_shm_accumulate");
  MPI_Comm_rank(comm, &window.rank);
  MPI_Comm_size(comm, &members);
  window.left = (window.rank + members - 1) % members;
  window.right = (window.rank + 1) % members;
  window.starts = calloc(members, sizeof(MPI_Aint));
  if (flavor == kCreated || flavor == kDynamic) window.memory = malloc(bytes);
  if (flavor == kCreated) {
    MPI_Win_create(window.memory, bytes, 1, hints, comm, &window.handle);
  } else if (flavor == kDynamic) {
    MPI_Win_create_dynamic(hints, comm, &window.handle);
    MPI_Win_attach(window.handle, window.memory, bytes);
    MPI_Get_address(window.memory, &window.starts[window.rank]);
  } else {
    (flavor == kShared ? MPI_Win_allocate_shared : MPI_Win_allocate)(
        bytes, 1, hints, comm, &window.memory, &window.handle);
  }
  MPI_Info_free(&hints);
  memset(window.memory, 0, bytes);
  // It is also the barrier behind which every rank's memory is zero.
  MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, window.starts, 1, MPI_AINT, comm);
  return window;
}

static void CloseWindow(struct Window* window) {
  MPI_Barrier(window->comm);
  if (window->flavor == kDynamic) MPI_Win_detach(window->handle, window->memory);
  MPI_Win_free(&window->handle);
  if (window->flavor == kCreated || window->flavor == kDynamic) free(window->memory);
  free(window->starts);
}

static MPI_Group GroupOf(const struct Window* window, int member) {
  MPI_Group all, one;
  MPI_Comm_group(window->comm, &all);
  MPI_Group_incl(all, 1, &member, &one);
  MPI_Group_free(&all);
  return one;
}

// Lets each rank reach its right neighbour's memory.
static void BeginEpoch(const struct Window* window, enum Sync sync) {
  MPI_Barrier(window->comm);
  if (sync == kFence) MPI_Win_fence(MPI_MODE_NOPRECEDE, window->handle);
  if (sync == kLock) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, window->right, 0, window->handle);
  if (sync == kLockAll) MPI_Win_lock_all(0, window->handle);
  if (sync == kPostStart) {
    MPI_Group origin = GroupOf(window, window->left), target = GroupOf(window, window->right);
    MPI_Win_post(origin, 0, window->handle);
    MPI_Win_start(target, 0, window->handle);
    MPI_Group_free(&origin);
    MPI_Group_free(&target);
  }
}

// On return, this rank's memory has all that its left neighbour wrote.
static void EndEpoch(const struct Window* window, enum Sync sync) {
  if (sync == kFence) MPI_Win_fence(MPI_MODE_NOSUCCEED, window->handle);
  if (sync == kLock) MPI_Win_unlock(window->right, window->handle);
  if (sync == kLockAll) MPI_Win_unlock_all(window->handle);
  if (sync == kLock || sync == kLockAll) MPI_Barrier(window->comm);
  if (sync == kPostStart) {
    MPI_Win_complete(window->handle);
    MPI_Win_wait(window->handle);
  }
}

// Puts `length` ints, adds `increment` to each unless that is 0, and gets them back.
static void PassAround(const struct Window* window, enum Sync sync, int length, int increment) {
  const int seed = length % 1000 + 10 * sync, to = window->right;
  const MPI_Aint start = window->starts[to];
  int *out = Make(length, seed + window->rank), *in = Allocate(length), *memory = window->memory;
  memory[length] = -1;
  BeginEpoch(window, sync);
  MPI_Put(out, length, MPI_INT, to, start, length, MPI_INT, window->handle);
  EndEpoch(window, sync);
  Verify(memory, length, seed + window->left);

  if (increment != 0) {
    for (int i = 0; i < length; ++i) out[i] = increment * 7919;
    BeginEpoch(window, sync);
    MPI_Accumulate(out, length, MPI_INT, to, start, length, MPI_INT, MPI_SUM, window->handle);
    EndEpoch(window, sync);
    Verify(memory, length, seed + window->left + increment);
  }

  BeginEpoch(window, sync);
  MPI_Get(in, length, MPI_INT, to, start, length, MPI_INT, window->handle);
  EndEpoch(window, sync);
  Verify(in, length, seed + window->rank + increment);
  REQUIRE(memory[length] == -1 && in[length] == 0);
  free(out);
  free(in);
}

static void RunEveryEpoch(MPI_Comm comm, enum Flavor first, enum Flavor last) {
  // In ints: empty, inline, injected, one packet, and many.
  static const int kLengths[] = {0, 1, 200, 3000, 70000};
  for (enum Flavor flavor = first; flavor <= last; ++flavor) {
    struct Window window = OpenWindow(comm, flavor, 70004 * sizeof(int));
    for (int sync = 0; sync < kSyncs; ++sync) {
      for (int i = 0; i < COUNT(kLengths); ++i) {
        // Intel MPI 2021.17 may hang after these, as docs/mpi.md says.
        if (flavor == kDynamic && kLengths[i] > 3000 && IsIntelMpi()) continue;
        sprintf(current_case, " (flavor %d, sync %d, %d ints)", flavor, sync, kLengths[i]);
        PassAround(&window, sync, kLengths[i], 3);
      }
    }
    CloseWindow(&window);
  }
}

static void Epochs(void) { RunEveryEpoch(world, kCreated, kAllocated); }

static void Dynamic(void) { RunEveryEpoch(world, kDynamic, kDynamic); }

// Only ranks that MPI sees on one host can have a shared window.
static void EpochsOnAHost(void) {
  MPI_Comm host;
  MPI_Comm_split_type(world, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
  RunEveryEpoch(host, kCreated, kShared);
  MPI_Comm_free(&host);
}

// Four times what an ordinary user may pin.
static void Large(void) {
  enum { kLength = 8 << 20 };
  for (enum Flavor flavor = kCreated; flavor <= kAllocated; ++flavor) {
    sprintf(current_case, " (flavor %d)", flavor);
    struct Window window = OpenWindow(world, flavor, (kLength + 4) * sizeof(int));
    PassAround(&window, kLockAll, kLength, 0);
    CloseWindow(&window);
  }
}

// The classes of datatype by which the standard says what an operation takes.
enum { kInteger = 1, kReal = 2, kComplex = 4, kLogical = 8, kByte = 16, kPair = 32, kAny = 63 };

struct Type {
  const char* name;
  MPI_Datatype handle;
  int class, bytes;
  void (*store)(void* values, int index, int number);
  int (*equal)(const void* a, const void* b, int index);
};

// Values are compared by type, since long double has bytes that mean nothing.
#define DEFINE_ACCESSORS(name, type, value)                         \
  static void Store##name(void* values, int index, int number) {    \
    ((type*)values)[index] = (type)(value);                         \
  }                                                                 \
  static int Equal##name(const void* a, const void* b, int index) { \
    return ((const type*)a)[index] == ((const type*)b)[index];      \
  }
DEFINE_ACCESSORS(8, int8_t, number)
DEFINE_ACCESSORS(16, int16_t, number)
DEFINE_ACCESSORS(32, int32_t, number)
DEFINE_ACCESSORS(64, int64_t, number)
DEFINE_ACCESSORS(Bool, _Bool, number & 1)
DEFINE_ACCESSORS(Float, float, number / 4.0)
DEFINE_ACCESSORS(Double, double, number / 4.0)
DEFINE_ACCESSORS(LongDouble, long double, number / 4.0)
DEFINE_ACCESSORS(FloatComplex, float complex, number + 2 * I)
DEFINE_ACCESSORS(DoubleComplex, double complex, number + 2 * I)
DEFINE_ACCESSORS(LongDoubleComplex, long double complex, number + 2 * I)
#define TYPE(handle, class, type, accessors) \
  {#handle, handle, class, sizeof(type), Store##accessors, Equal##accessors}

// Small numbers, zeros among them. Sums get no negative ones, which overflow an unsigned type:
// Open MPI's vector code saturates there, and its scalar code wraps.
static void* MakeOperands(const struct Type* type, MPI_Op op, int count, int seed) {
  const int lowest = op == MPI_SUM ? 0 : -3;
  void* values = calloc(count, type->bytes);
  for (int i = 0; i < count; ++i) {
    type->store(values, i, lowest + (seed * 7 + i * (seed % 5 + 1)) % 11);
  }
  return values;
}

static void RequireEqual(const struct Type* type, const void* a, const void* b, int count) {
  for (int i = 0; i < count; ++i) REQUIRE(type->equal(a, b, i));
}

static void ApplyLocally(const struct Type* type, MPI_Op op, const char* in, char* out, int count) {
  if (op == MPI_REPLACE) {
    memcpy(out, in, (size_t)count * type->bytes);
  } else if (op != MPI_NO_OP) {
    MPI_Reduce_local(in, out, count, type->handle, op);
  }
}

// After a large fetch with MPI_NO_OP, Intel MPI 2021.17 may never return from MPI_Win_free. It does
// the same over verbs;ofi_rxm.
static int MayFetchWithNoOp(int count) { return count < 100 || !IsIntelMpi(); }

// Applies `op` to the neighbour's memory by each call. MPI keeps these in order with no flush.
static void CheckOperation(MPI_Win window, const struct Type* type, MPI_Op op, int count) {
  static int seed;
  const MPI_Datatype t = type->handle;
  char *start = MakeOperands(type, op, count, ++seed), *model = MakeOperands(type, op, count, seed);
  char *operands = MakeOperands(type, op, count, ++seed), *fetched = calloc(count, type->bytes);
  MPI_Accumulate(start, count, t, right, 0, count, t, MPI_REPLACE, window);
  MPI_Get_accumulate(operands, count, t, fetched, count, t, right, 0, count, t, op, window);
  MPI_Win_flush(right, window);
  RequireEqual(type, fetched, model, count);
  ApplyLocally(type, op, operands, model, count);

  if (op != MPI_NO_OP) MPI_Accumulate(start, count, t, right, 0, count, t, op, window);
  ApplyLocally(type, op, start, model, count);
  MPI_Fetch_and_op(operands, fetched, t, right, 0, op, window);
  MPI_Win_flush(right, window);
  RequireEqual(type, fetched, model, 1);
  ApplyLocally(type, op, operands, model, 1);

  if (MayFetchWithNoOp(count)) {
    MPI_Get_accumulate(NULL, 0, t, fetched, count, t, right, 0, count, t, MPI_NO_OP, window);
  } else {
    MPI_Get(fetched, count, t, right, 0, count, t, window);
  }
  MPI_Win_flush(right, window);
  RequireEqual(type, fetched, model, count);
  free(start);
  free(model);
  free(operands);
  free(fetched);
}

static void CheckCompareAndSwap(MPI_Win window, const struct Type* type) {
  int64_t one = 0, two = 0, fetched = 0;
  type->store(&one, 0, 1);
  type->store(&two, 0, -2);
  MPI_Accumulate(&one, 1, type->handle, right, 0, 1, type->handle, MPI_REPLACE, window);
  // The first swap and the last find another value than they expect.
  const int64_t *expected[] = {&two, &one, &one}, *found[] = {&one, &one, &two};
  for (int i = 0; i < COUNT(expected); ++i) {
    MPI_Compare_and_swap(&two, expected[i], &fetched, type->handle, right, 0, window);
    MPI_Win_flush(right, window);
    RequireEqual(type, &fetched, found[i], 1);
  }
}

static void Arithmetic(void) {
  const struct Type types[] = {
      TYPE(MPI_INT8_T, kInteger, int8_t, 8),
      TYPE(MPI_UINT8_T, kInteger, uint8_t, 8),
      TYPE(MPI_SHORT, kInteger, short, 16),
      TYPE(MPI_UNSIGNED_SHORT, kInteger, unsigned short, 16),
      TYPE(MPI_INT, kInteger, int, 32),
      TYPE(MPI_UNSIGNED, kInteger, unsigned, 32),
      TYPE(MPI_INT64_T, kInteger, int64_t, 64),
      TYPE(MPI_UINT64_T, kInteger, uint64_t, 64),
      TYPE(MPI_FLOAT, kReal, float, Float),
      TYPE(MPI_DOUBLE, kReal, double, Double),
      TYPE(MPI_LONG_DOUBLE, kReal, long double, LongDouble),
      TYPE(MPI_C_FLOAT_COMPLEX, kComplex, float complex, FloatComplex),
      TYPE(MPI_C_DOUBLE_COMPLEX, kComplex, double complex, DoubleComplex),
      TYPE(MPI_C_LONG_DOUBLE_COMPLEX, kComplex, long double complex, LongDoubleComplex),
      TYPE(MPI_C_BOOL, kLogical, _Bool, Bool),
      TYPE(MPI_BYTE, kByte, char, 8),
      TYPE(MPI_2INT, kPair, int[2], 64)};
#define OP(handle, classes) {#handle, handle, classes}
  const struct {
    const char* name;
    MPI_Op handle;
    int classes;
  } ops[] = {OP(MPI_SUM, kInteger | kReal | kComplex),
             OP(MPI_PROD, kInteger | kReal | kComplex),
             OP(MPI_MIN, kInteger | kReal),
             OP(MPI_MAX, kInteger | kReal),
             OP(MPI_LAND, kInteger | kLogical),
             OP(MPI_LOR, kInteger | kLogical),
             OP(MPI_LXOR, kInteger | kLogical),
             OP(MPI_BAND, kInteger | kByte),
             OP(MPI_BOR, kInteger | kByte),
             OP(MPI_BXOR, kInteger | kByte),
             OP(MPI_MINLOC, kPair),
             OP(MPI_MAXLOC, kPair),
             OP(MPI_REPLACE, kAny),
             OP(MPI_NO_OP, kAny)};
  // The last is more than a packet holds, for the wider types.
  static const int kCounts[] = {1, 11, 2100};

  struct Window window = OpenWindow(world, kCreated, 2100 * sizeof(long double complex));
  BeginEpoch(&window, kLockAll);
  for (const struct Type* type = types; type < types + COUNT(types); ++type) {
    for (int op = 0; op < COUNT(ops); ++op) {
      for (int i = 0; i < COUNT(kCounts) && (ops[op].classes & type->class); ++i) {
        if (ops[op].handle == MPI_NO_OP && !MayFetchWithNoOp(kCounts[i])) continue;
        sprintf(current_case, " (%s on %d %s)", ops[op].name, kCounts[i], type->name);
        CheckOperation(window.handle, type, ops[op].handle, kCounts[i]);
      }
    }
    sprintf(current_case, " (%s)", type->name);
    if (type->class & (kInteger | kLogical | kByte)) CheckCompareAndSwap(window.handle, type);
  }
  EndEpoch(&window, kLockAll);
  CloseWindow(&window);
}

// Both sides have gaps, of different widths. It uses the calls that give a request.
static void CheckStrided(int blocks, int width) {
  const int near = width + 1, far = width + 3;
  MPI_Datatype ours, theirs;
  MPI_Type_vector(blocks, width, near, MPI_INT, &ours);
  MPI_Type_vector(blocks, width, far, MPI_INT, &theirs);
  MPI_Type_commit(&ours);
  MPI_Type_commit(&theirs);
  struct Window window = OpenWindow(world, kAllocated, blocks * far * sizeof(int));
  int *out = Make(blocks * near, rank), *twice = Allocate(blocks * near);
  int *thrice = Allocate(blocks * near), *memory = window.memory;
  MPI_Request request;

  BeginEpoch(&window, kLock);
  for (int step = 0; step < 4; ++step) {
    const MPI_Win w = window.handle;
    if (step == 0) MPI_Rput(out, 1, ours, right, 0, 1, theirs, w, &request);
    if (step == 1) MPI_Raccumulate(out, 1, ours, right, 0, 1, theirs, MPI_SUM, w, &request);
    if (step == 2) {
      MPI_Rget_accumulate(out, 1, ours, twice, 1, ours, right, 0, 1, theirs, MPI_SUM, w, &request);
    }
    if (step == 3) MPI_Rget(thrice, 1, ours, right, 0, 1, theirs, w, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (step < 3) MPI_Win_flush(right, w);
  }
  for (int i = 0; i < blocks * near; ++i) {
    const int sent = i % near < width ? out[i] : 0;
    sprintf(current_case, " (%d blocks, int %d: %d, %d)", blocks, i, twice[i], thrice[i]);
    REQUIRE(twice[i] == 2 * sent && thrice[i] == 3 * sent);
  }
  EndEpoch(&window, kLock);
  for (int i = 0; i < blocks * far; ++i) {
    REQUIRE(memory[i] == (i % far < width ? 3 * (left * 7919 + i / far * near + i % far) : 0));
  }
  CloseWindow(&window);
  MPI_Type_free(&ours);
  MPI_Type_free(&theirs);
  free(out);
  free(twice);
  free(thrice);
}

static void Derived(void) {
  CheckStrided(100, 1);
  CheckStrided(5, 5000);
}

// Draws numbers from rank 0's counter, and keeps what is needed to tell that none came twice.
struct Drawer {
  MPI_Win window;
  int thread;
  uint64_t count, digest;
};

// Not linear, so that a number which is missing cannot make up for one that came twice.
static uint64_t Scramble(uint64_t number) {
  number = (number + 1) * 0x9e3779b97f4a7c15U;
  return (number ^ number >> 29) * 0x9e3779b97f4a7c15U;
}

static void DrawTicket(struct Drawer* drawer) {
  const uint64_t one = 1;
  uint64_t ticket;
  MPI_Fetch_and_op(&one, &ticket, MPI_UINT64_T, 0, 0, MPI_SUM, drawer->window);
  MPI_Win_flush(0, drawer->window);
  ++drawer->count;
  drawer->digest += Scramble(ticket);
}

// The counter has reached the number of draws, and each number below it was drawn once.
static void VerifyTickets(const struct Window* window, const struct Drawer* drawers, int count) {
  uint64_t totals[2] = {0, 0}, digest = 0;
  for (int i = 0; i < count; ++i) totals[0] += drawers[i].count, totals[1] += drawers[i].digest;
  MPI_Allreduce(MPI_IN_PLACE, totals, 2, MPI_UINT64_T, MPI_SUM, world);
  for (uint64_t ticket = 0; ticket < totals[0]; ++ticket) digest += Scramble(ticket);
  REQUIRE(digest == totals[1]);
  REQUIRE(rank != 0 || *(uint64_t*)window->memory == totals[0]);
}

// Until the file "stop" exists. Rank 0 prints "round N" whenever every rank has drawn some more.
static void Tickets(void) {
  struct Window window = OpenWindow(world, kAllocated, 2 * sizeof(uint64_t));
  struct Drawer drawer = {.window = window.handle};
  BeginEpoch(&window, kLockAll);
  for (int round = 0, stop = 0; !stop; ++round) {
    for (int i = 0; i < 20; ++i) DrawTicket(&drawer);
    stop = access("stop", F_OK) == 0;
    MPI_Allreduce(MPI_IN_PLACE, &stop, 1, MPI_INT, MPI_LOR, world);
    if (rank == 0) printf("round %d\n", round);
  }
  EndEpoch(&window, kLockAll);
  VerifyTickets(&window, &drawer, 1);
  CloseWindow(&window);
}

enum { kThreads = 3, kThreadLength = 6000 };

static void* WorkInThread(void* argument) {
  struct Drawer* drawer = argument;
  const MPI_Aint slot = (1 + drawer->thread) * kThreadLength * sizeof(int);
  for (int round = 0; round < 20; ++round) {
    const int length = round % 2 ? kThreadLength : 5, seed = round * kThreads + drawer->thread;
    int *out = Make(length, seed), *in = Allocate(length);
    MPI_Put(out, length, MPI_INT, right, slot, length, MPI_INT, drawer->window);
    MPI_Win_flush(right, drawer->window);
    MPI_Get(in, length, MPI_INT, right, slot, length, MPI_INT, drawer->window);
    MPI_Win_flush(right, drawer->window);
    Verify(in, length, seed);
    DrawTicket(drawer);
    free(out);
    free(in);
  }
  return NULL;
}

static void Threads(void) {
  struct Window window = OpenWindow(world, kCreated, (1 + kThreads) * kThreadLength * sizeof(int));
  struct Drawer drawers[kThreads];
  pthread_t threads[kThreads];
  BeginEpoch(&window, kLockAll);
  for (int i = 0; i < kThreads; ++i) {
    drawers[i] = (struct Drawer){.window = window.handle, .thread = i};
    REQUIRE(pthread_create(&threads[i], NULL, WorkInThread, &drawers[i]) == 0);
  }
  for (int i = 0; i < kThreads; ++i) pthread_join(threads[i], NULL);
  EndEpoch(&window, kLockAll);
  VerifyTickets(&window, drawers, kThreads);
  CloseWindow(&window);
}

// All ranks raise two counters of the last rank: one under its lock, one by compare-and-swap.
static void Contention(void) {
  enum { kEach = 20 };
  struct Window window = OpenWindow(world, kAllocated, 2 * sizeof(int64_t));
  const int owner = size - 1;
  int64_t seen, guess, raised, *counters = window.memory;
  for (int i = 0; i < kEach; ++i) {
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, owner, 0, window.handle);
    MPI_Get(&seen, 1, MPI_INT64_T, owner, 0, 1, MPI_INT64_T, window.handle);
    MPI_Win_flush(owner, window.handle);
    raised = seen + 1;
    MPI_Put(&raised, 1, MPI_INT64_T, owner, 0, 1, MPI_INT64_T, window.handle);
    MPI_Win_unlock(owner, window.handle);

    MPI_Win_lock(MPI_LOCK_SHARED, owner, 0, window.handle);
    do {
      guess = seen, raised = seen + 1;
      MPI_Compare_and_swap(&raised, &guess, &seen, MPI_INT64_T, owner, sizeof(int64_t),
                           window.handle);
      MPI_Win_flush(owner, window.handle);
    } while (seen != guess);
    MPI_Win_unlock(owner, window.handle);
  }
  MPI_Barrier(world);
  REQUIRE(rank != owner || (counters[0] == size * kEach && counters[1] == size * kEach));
  CloseWindow(&window);
}

// The rank's TCP sockets have carried no more than a launcher's chatter so far.
static void NoTcp(void) {
  uint64_t bytes = 0;
  for (int fd = 0; fd < 1024; ++fd) {
    struct tcp_info info = {0};
    socklen_t length = sizeof(info);
    if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &length) != 0) continue;
    bytes += info.tcpi_bytes_acked + info.tcpi_bytes_received;
  }
  sprintf(current_case, " (%lu bytes)", (unsigned long)bytes);
  REQUIRE(bytes < 256 << 10);
}

int main(int argc, char** argv) {
  static const struct Check kChecks[] = {{"epochs", Epochs},   {"epochs-on-a-host", EpochsOnAHost},
                                         {"large", Large},     {"arithmetic", Arithmetic},
                                         {"derived", Derived}, {"tickets", Tickets},
                                         {"threads", Threads}, {"contention", Contention},
                                         {"no-tcp", NoTcp},    {"dynamic", Dynamic}};
  return RunChecks(argc, argv, kChecks, COUNT(kChecks));
}
