// Checks an MPI's point-to-point, collective, one-sided and threaded calls. check_runner.h says how
// it is run.

#include <pthread.h>

#include "check_runner.h"

// In ints: empty, inline, injected, the largest eager, the smallest rendezvous, and larger.
static const int kLengths[] = {0, 1, 200, 4096, 4097, 70000};
enum { kLongest = 70000 };

static int LengthOf(const MPI_Status* status) {
  int length;
  MPI_Get_count(status, MPI_INT, &length);
  return length;
}

// Messages of every protocol, from everyone to everyone, may not overtake each other.
static void Ordering(void) {
  enum { kEach = 24 };
  MPI_Request requests[size * kEach];
  int* out[kEach];
  for (int i = 0; i < kEach; ++i) {
    const int length = kLengths[i * 5 % COUNT(kLengths)];
    out[i] = Make(length, rank * kEach + i);
    for (int to = 0; to < size; ++to) {
      MPI_Isend(out[i], length, MPI_INT, to, 0, world, &requests[to * kEach + i]);
    }
  }
  int* in = Allocate(kLongest);
  for (int from = 0; from < size; ++from) {
    for (int i = 0; i < kEach; ++i) {
      MPI_Status status;
      MPI_Recv(in, kLongest, MPI_INT, from, 0, world, &status);
      REQUIRE(LengthOf(&status) == kLengths[i * 5 % COUNT(kLengths)]);
      Verify(in, LengthOf(&status), from * kEach + i);
    }
  }
  MPI_Waitall(size * kEach, requests, MPI_STATUSES_IGNORE);
  for (int i = 0; i < kEach; ++i) free(out[i]);
  free(in);
}

// MPI_ANY_SOURCE and MPI_ANY_TAG keep each sender's order, and stay in their communicator.
static void Wildcards(void) {
  enum { kEach = 30 };
  MPI_Comm other;
  MPI_Comm_dup(world, &other);
  if (rank != 0) {
    MPI_Request aside;
    MPI_Isend(&rank, 1, MPI_INT, 0, 0, other, &aside);
    for (int tag = 0; tag < kEach; ++tag) {
      int* out = Make(kLengths[tag % COUNT(kLengths)], rank + tag);
      MPI_Send(out, kLengths[tag % COUNT(kLengths)], MPI_INT, 0, tag, world);
      free(out);
    }
    MPI_Wait(&aside, MPI_STATUS_IGNORE);
  } else {
    int *in = Allocate(kLongest), *next = Allocate(size);
    MPI_Status status;
    for (int i = 0; i < (size - 1) * kEach; ++i) {
      MPI_Recv(in, kLongest, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, world, &status);
      REQUIRE(status.MPI_TAG == next[status.MPI_SOURCE]++);
      REQUIRE(LengthOf(&status) == kLengths[status.MPI_TAG % COUNT(kLengths)]);
      Verify(in, LengthOf(&status), status.MPI_SOURCE + status.MPI_TAG);
    }
    for (int i = 1; i < size; ++i) {
      MPI_Recv(in, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, other, &status);
      REQUIRE(in[0] == status.MPI_SOURCE);
    }
    free(in);
    free(next);
  }
  MPI_Comm_free(&other);
}

// Rank 0 gets many times more messages than it has receive buffers before it asks for the first,
// and then takes them in the reverse order.
static void Flood(void) {
  enum { kEach = 3000, kLength = 40 };
  static MPI_Request requests[kEach];
  int* values = Make(kEach + kLength, rank);
  if (rank != 0) {
    for (int i = 0; i < kEach; ++i) {
      MPI_Isend(values + i, kLength, MPI_INT, 0, i, world, &requests[i]);
    }
  }
  MPI_Barrier(world);
  if (rank != 0) {
    MPI_Waitall(kEach, requests, MPI_STATUSES_IGNORE);
  } else {
    for (int from = size - 1; from > 0; --from) {
      for (int i = kEach - 1; i >= 0; --i) {
        MPI_Recv(values, kLength, MPI_INT, from, i, world, MPI_STATUS_IGNORE);
        REQUIRE(values[0] == from * 7919 + i && values[kLength - 1] == values[0] + kLength - 1);
      }
    }
  }
  free(values);
}

static void Probes(void) {
  for (int i = 0; i < COUNT(kLengths); ++i) {
    const int length = kLengths[i];
    int *first = Make(length, rank), *second = Make(length, -rank), *in = Allocate(length), found;
    MPI_Request requests[2];
    MPI_Status status;
    MPI_Message message;
    MPI_Isend(first, length, MPI_INT, right, i, world, &requests[0]);
    MPI_Isend(second, length, MPI_INT, right, i, world, &requests[1]);
    MPI_Probe(MPI_ANY_SOURCE, i, world, &status);
    REQUIRE(status.MPI_SOURCE == left && LengthOf(&status) == length);
    MPI_Iprobe(left, 999, world, &found, MPI_STATUS_IGNORE);
    REQUIRE(!found);
    MPI_Mprobe(left, i, world, &message, &status);
    MPI_Recv(in, length, MPI_INT, left, i, world, MPI_STATUS_IGNORE);
    Verify(in, length, -left);
    MPI_Mrecv(in, length, MPI_INT, &message, MPI_STATUS_IGNORE);
    Verify(in, length, left);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    free(first);
    free(second);
    free(in);
  }
}

// Synchronous sends, cancelled receives and truncation.
static void Modes(void) {
  int *out = Make(kLongest, rank), *in = Allocate(kLongest), flag;
  MPI_Request request;
  MPI_Status status;
  MPI_Irecv(in, 1, MPI_INT, left, 5, world, &request);
  MPI_Cancel(&request);
  MPI_Wait(&request, &status);
  MPI_Test_cancelled(&status, &flag);
  REQUIRE(flag);
  MPI_Barrier(world);

  MPI_Issend(out, 1, MPI_INT, right, 5, world, &request);
  MPI_Test(&request, &flag, MPI_STATUS_IGNORE);
  REQUIRE(!flag);
  MPI_Barrier(world);
  MPI_Recv(in, 1, MPI_INT, left, 5, world, MPI_STATUS_IGNORE);
  Verify(in, 1, left);
  MPI_Wait(&request, MPI_STATUS_IGNORE);

  MPI_Comm_set_errhandler(world, MPI_ERRORS_RETURN);
  for (int length = 10; length <= kLongest; length *= 7000) {
    MPI_Isend(out, length, MPI_INT, right, 6, world, &request);
    MPI_Error_class(MPI_Recv(in, length - 1, MPI_INT, left, 6, world, &status), &flag);
    REQUIRE(flag == MPI_ERR_TRUNCATE);
    REQUIRE(MPI_Wait(&request, MPI_STATUS_IGNORE) == MPI_SUCCESS);
  }
  MPI_Comm_set_errhandler(world, MPI_ERRORS_ARE_FATAL);
  free(out);
  free(in);
}

static void Collectives(void) {
  for (int i = 1; i < COUNT(kLengths); ++i) {
    const int length = kLengths[i], root = i % size;
    int *out = Make(length * size, rank), *in = Make(length * size, rank);
    MPI_Bcast(in, length, MPI_INT, root, world);
    Verify(in, length, root);
    MPI_Allreduce(out, in, length, MPI_INT, MPI_MAX, world);
    Verify(in, length, size - 1);
    MPI_Allgather(out, length, MPI_INT, in, length, MPI_INT, world);
    for (int from = 0; from < size; ++from) Verify(in + from * length, length, from);
    MPI_Alltoall(out, length, MPI_INT, in, length, MPI_INT, world);
    for (int j = 0; j < length * size; ++j) {
      REQUIRE(in[j] == j / length * 7919 + rank * length + j % length);
    }
    MPI_Request request;
    MPI_Ireduce(out, in, length, MPI_INT, MPI_MIN, root, world, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (rank == root) Verify(in, length, 0);
    free(out);
    free(in);
  }
  MPI_Comm half;
  int sum, expected = 0;
  MPI_Comm_split(world, rank % 2, rank, &half);
  MPI_Scan(&rank, &sum, 1, MPI_INT, MPI_SUM, half);
  for (int member = rank; member >= 0; member -= 2) expected += member;
  REQUIRE(sum == expected);
  MPI_Comm_free(&half);
}

static void OneSided(void) {
  int *exposed = Allocate(kLongest), *out = Make(kLongest, rank), *in = Allocate(kLongest);
  const int one = 1;
  MPI_Win window;
  MPI_Win_create(exposed, (kLongest + 1) * sizeof(int), sizeof(int), MPI_INFO_NULL, world, &window);
  MPI_Win_fence(0, window);
  MPI_Put(out, kLongest, MPI_INT, right, 0, kLongest, MPI_INT, window);
  MPI_Accumulate(&one, 1, MPI_INT, 0, kLongest, 1, MPI_INT, MPI_SUM, window);
  MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
  Verify(exposed, kLongest, left);
  REQUIRE(exposed[kLongest] == (rank == 0 ? size : 0));
  MPI_Win_lock(MPI_LOCK_SHARED, right, 0, window);
  MPI_Get(in, kLongest, MPI_INT, right, 0, kLongest, MPI_INT, window);
  MPI_Win_unlock(right, window);
  Verify(in, kLongest, rank);
  MPI_Win_free(&window);
  free(exposed);
  free(out);
  free(in);
}

// The MPI's idea of which ranks share memory is that of the simulated nodes.
static void Hosts(void) {
  MPI_Comm host;
  MPI_Win window;
  MPI_Aint bytes;
  int members, unit, *first;
  const int node = atoi(getenv("XRCM_NODE") + 1);
  MPI_Comm_split_type(world, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
  MPI_Comm_size(host, &members);
  REQUIRE(members < size && rank / members == node);
  MPI_Win_allocate_shared(sizeof(int), sizeof(int), MPI_INFO_NULL, host, &first, &window);
  *first = node;
  MPI_Win_fence(0, window);
  MPI_Win_shared_query(window, 0, &bytes, &unit, &first);
  for (int i = 0; i < members; ++i) REQUIRE(first[i] == node);
  MPI_Win_free(&window);
  MPI_Comm_free(&host);
}

static void Exchange(int tag, int rounds) {
  int* in = Allocate(kLongest);
  for (int i = 0; i < rounds; ++i) {
    const int length = kLengths[(i + tag) % COUNT(kLengths)];
    int* out = Make(length, rank + tag + i);
    MPI_Sendrecv(out, length, MPI_INT, right, tag, in, length, MPI_INT, left, tag, world,
                 MPI_STATUS_IGNORE);
    Verify(in, length, left + tag + i);
    free(out);
  }
  free(in);
}

static void* ExchangeInThread(void* tag) {
  Exchange(*(int*)tag, 30);
  return NULL;
}

static void Threads(void) {
  int tags[] = {1, 2, 3}, level;
  pthread_t threads[COUNT(tags)];
  MPI_Query_thread(&level);
  REQUIRE(level == MPI_THREAD_MULTIPLE);
  for (int i = 0; i < COUNT(tags); ++i) {
    REQUIRE(pthread_create(&threads[i], NULL, ExchangeInThread, &tags[i]) == 0);
  }
  for (int i = 0; i < COUNT(tags); ++i) pthread_join(threads[i], NULL);
}

// One small message goes round a ring. Nobody sends anything else until rank 0's input ends, so
// that the QPs can be counted.
static void Token(void) {
  int hops = 0;
  if (rank != 0) MPI_Recv(&hops, 1, MPI_INT, left, 0, world, MPI_STATUS_IGNORE);
  ++hops;
  MPI_Send(&hops, 1, MPI_INT, right, 0, world);
  if (rank == 0) {
    MPI_Recv(&hops, 1, MPI_INT, left, 0, world, MPI_STATUS_IGNORE);
    REQUIRE(hops == size);
    puts("token is back");
    fflush(stdout);
    while (getchar() != EOF) continue;
  }
  if (rank != 0) MPI_Recv(&hops, 1, MPI_INT, left, 0, world, MPI_STATUS_IGNORE);
  if (right != 0) MPI_Send(&hops, 1, MPI_INT, right, 0, world);
}

int main(int argc, char** argv) {
  static const struct Check kChecks[] = {{"ordering", Ordering},  {"wildcards", Wildcards},
                                         {"flood", Flood},        {"probes", Probes},
                                         {"modes", Modes},        {"collectives", Collectives},
                                         {"one-sided", OneSided}, {"threads", Threads},
                                         {"token", Token},        {"hosts", Hosts}};
  return RunChecks(argc, argv, kChecks, COUNT(kChecks));
}
