// soak SEED LARGEST STOP_FILE: seeded rounds of small, large, synchronous, collective and one-sided
// traffic, until STOP_FILE exists. LARGEST is the longest message, in bytes. Every byte is checked,
// and a wrong one aborts the job. Rank 0 prints "round N" when all ranks have finished that round,
// and "done" at the end.

#include <mpi.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { kMostMessages = 48, kGuardBytes = 16, kUnwritten = 0xa5, kWindowBytes = 400000 };

static const MPI_Comm world = MPI_COMM_WORLD;
static int rank, size, largest, round_number;
// Every rank draws the same numbers from it, and so knows what the others do.
static uint64_t plan;

// Idle ranks call this, in MPI and in the provider. Sleeping leaves the cores to the daemons.
int sched_yield(void) { return usleep(200); }

// A linear congruential generator, whose upper bits are good enough for this.
static uint32_t Next(uint64_t* state) {
  *state = *state * 6364136223846793005U + 1442695040888963407U;
  return *state >> 32;
}

static int Draw(int below) { return (int)(Next(&plan) % below); }

// Inline, copied, around the switch to rendezvous, larger, and now and then up to `most`.
static int DrawLength(int most) {
  const int kind = Draw(100);
  const int length = kind < 40   ? Draw(200)
                     : kind < 65 ? Draw(16000)
                     : kind < 80 ? 16200 + Draw(400)
                     : kind < 99 ? Draw(200000)
                                 : Draw(most + 1);
  return length < most ? length : most;
}

static void Fail(const char* what, const char* problem, int offset, int length) {
  fprintf(stderr, "soak: rank %d, round %d: %s of %d bytes: %s %d\n", rank, round_number, what,
          length, problem, offset);
  MPI_Abort(world, 1);
}

static uint8_t* Allocate(int length) {
  uint8_t* bytes = malloc(length + kGuardBytes);
  if (bytes == NULL) Fail("a buffer", "no memory at byte", 0, length);
  return memset(bytes, kUnwritten, length + kGuardBytes);
}

static void Fill(uint8_t* bytes, int length, uint64_t content) {
  for (int i = 0; i < length; ++i) bytes[i] = Next(&content) >> 24;
}

static void Verify(const char* what, const uint8_t* bytes, int length, uint64_t content) {
  for (int i = 0; i < length; ++i) {
    if (bytes[i] != Next(&content) >> 24) Fail(what, "wrong data at byte", i, length);
  }
}

// Spoils the buffer first, so that a peer that still read it would get wrong data.
static void Release(const char* what, uint8_t* bytes, int length) {
  for (int i = length; i < length + kGuardBytes; ++i) {
    if (bytes[i] != kUnwritten) Fail(what, "written past its end, at byte", i, length);
  }
  explicit_bzero(bytes, length);
  free(bytes);
}

struct Message {
  int from, to, tag, length, synchronous;
  uint64_t content;
  uint8_t *out, *in;
};

static void PostReceives(struct Message* messages, int count, MPI_Request* requests) {
  for (int i = 0; i < count; ++i) {
    struct Message* message = &messages[i];
    if (message->to != rank) continue;
    message->in = Allocate(message->length);
    MPI_Irecv(message->in, message->length, MPI_BYTE, message->from, message->tag, world,
              &requests[i]);
  }
}

static void PostSends(struct Message* messages, int count, MPI_Request* requests) {
  for (int i = 0; i < count; ++i) {
    struct Message* message = &messages[i];
    if (message->from != rank) continue;
    message->out = Allocate(message->length);
    Fill(message->out, message->length, message->content);
    (message->synchronous ? MPI_Issend : MPI_Isend)(message->out, message->length, MPI_BYTE,
                                                    message->to, message->tag, world, &requests[i]);
  }
}

// There are only two tags, so a message that is repeated, lost or overtaken meets the wrong
// receive.
static void ExchangeMessages(void) {
  struct Message messages[kMostMessages];
  MPI_Request requests[2 * kMostMessages];  // The receives, then the sends.
  const int count = 1 + Draw(kMostMessages);
  for (int i = 0; i < count; ++i) {
    struct Message* message = &messages[i];
    // A third follow their predecessor, which makes bursts between two ranks.
    const int follows = i > 0 && Draw(3) == 0;
    message->from = follows ? message[-1].from : Draw(size);
    message->to = follows ? message[-1].to : Draw(size);
    message->tag = Draw(2);
    message->length = DrawLength(largest);
    message->synchronous = Draw(4) == 0;
    message->content = Next(&plan);
    requests[i] = requests[count + i] = MPI_REQUEST_NULL;
  }
  // One rank computes between its sends and its receives, so its messages arrive unexpected.
  const int late = Draw(size) == rank;
  if (!late) PostReceives(messages, count, requests);
  PostSends(messages, count, requests + count);
  if (late) {
    usleep(5000);
    PostReceives(messages, count, requests);
  }

  while (1) {
    int index, length;
    MPI_Status status;
    MPI_Waitany(2 * count, requests, &index, &status);
    if (index == MPI_UNDEFINED) return;
    const struct Message* message = &messages[index % count];
    if (index >= count) {
      Release("a send", message->out, message->length);
      continue;
    }
    MPI_Get_count(&status, MPI_BYTE, &length);
    if (length != message->length) Fail("a receive", "its length is", length, message->length);
    Verify("a receive", message->in, length, message->content);
    Release("a receive", message->in, length);
  }
}

static void Broadcast(int length, uint64_t content) {
  const int root = Draw(size);
  uint8_t* bytes = Allocate(length);
  if (rank == root) Fill(bytes, length, content);
  MPI_Bcast(bytes, length, MPI_BYTE, root, world);
  Verify("a broadcast", bytes, length, content);
  Release("a broadcast", bytes, length);
}

static void AllToAll(int length, uint64_t content) {
  uint8_t *out = Allocate(size * length), *in = Allocate(size * length);
  for (int to = 0; to < size; ++to) Fill(out + to * length, length, content + rank * size + to);
  MPI_Alltoall(out, length, MPI_BYTE, in, length, MPI_BYTE, world);
  Release("an all-to-all", out, size * length);
  for (int from = 0; from < size; ++from) {
    Verify("an all-to-all", in + from * length, length, content + from * size + rank);
  }
  Release("an all-to-all", in, size * length);
}

static void AllReduce(int length, uint64_t content) {
  uint8_t *part = Allocate(length), *total = Allocate(length);
  Fill(part, length, content + rank);
  MPI_Allreduce(part, total, length, MPI_BYTE, MPI_BXOR, world);
  // Taking out the others' parts must leave that of rank 0.
  for (int other = 1; other < size; ++other) {
    Fill(part, length, content + other);
    for (int i = 0; i < length; ++i) total[i] ^= part[i];
  }
  Verify("an all-reduce", total, length, content);
  Release("an all-reduce", part, length);
  Release("an all-reduce", total, length);
}

// A rank's window.
struct Exposed {
  uint64_t counter;
  uint8_t bytes[kWindowBytes];
};

// Each rank writes to another and reads that back, and adds to its counter. A counter has one
// writer in a round, so an addition that is lost or repeated shows at once.
static void UseWindow(MPI_Win window, const struct Exposed* exposed) {
  const int shift = Draw(size), length = DrawLength(kWindowBytes), additions = 4;
  const int to = (rank + shift) % size, from = (rank + size - shift) % size;
  const uint64_t content = Next(&plan), one = 1;
  const MPI_Aint start = offsetof(struct Exposed, bytes);
  uint8_t *out = Allocate(length), *in = Allocate(length);
  uint64_t fetched[additions];
  Fill(out, length, content + rank);
  MPI_Win_lock(Draw(2) ? MPI_LOCK_SHARED : MPI_LOCK_EXCLUSIVE, to, 0, window);
  MPI_Put(out, length, MPI_BYTE, to, start, length, MPI_BYTE, window);
  for (int i = 0; i < additions; ++i) {
    MPI_Fetch_and_op(&one, &fetched[i], MPI_UINT64_T, to, 0, MPI_SUM, window);
  }
  MPI_Win_flush(to, window);
  Release("a put", out, length);
  MPI_Get(in, length, MPI_BYTE, to, start, length, MPI_BYTE, window);
  MPI_Win_unlock(to, window);
  Verify("a get", in, length, content + rank);
  Release("a get", in, length);
  for (int i = 0; i < additions; ++i) {
    if (fetched[i] != (uint64_t)round_number * additions + i) {
      Fail("a fetch-and-add", "it found", fetched[i], sizeof(one));
    }
  }
  MPI_Barrier(world);
  Verify("a put", exposed->bytes, length, content + from);
}

int main(int argc, char** argv) {
  if (argc != 4) return fputs("usage: soak SEED LARGEST STOP_FILE\n", stderr), 2;
  plan = strtoull(argv[1], NULL, 10);
  largest = atoi(argv[2]);
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(world, &rank);
  MPI_Comm_size(world, &size);
  setlinebuf(stdout);
  static struct Exposed exposed;
  MPI_Win window;
  MPI_Win_create(&exposed, sizeof(exposed), 1, MPI_INFO_NULL, world, &window);

  void (*const collectives[])(int, uint64_t) = {Broadcast, AllToAll, AllReduce};
  for (int stop = 0; !stop; ++round_number) {
    ExchangeMessages();
    const int which = Draw(3), length = DrawLength(largest / size);
    collectives[which](length, Next(&plan));
    UseWindow(window, &exposed);
    stop = access(argv[3], F_OK) == 0;
    MPI_Allreduce(MPI_IN_PLACE, &stop, 1, MPI_INT, MPI_LOR, world);
    if (rank == 0) printf("round %d\n", round_number);
  }
  MPI_Win_free(&window);
  MPI_Finalize();
  if (rank == 0) puts("done");
  return 0;
}
