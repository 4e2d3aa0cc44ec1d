// Sends large messages from and into every kind of memory, and checks each byte. It is meant for an
// ordinary user's limit on pinned memory, and an even number of ranks. The first argument is the
// size of the largest message in MiB. Rank 0 prints "NAME ok" for each check; a wrong result aborts
// the job. Link it with libfabric.

#define _GNU_SOURCE
#include <mpi.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define REQUIRE(condition)                                                                 \
  do {                                                                                     \
    if (!(condition)) {                                                                    \
      fprintf(stderr, "rank %d, line %d: %s does not hold\n", rank, __LINE__, #condition); \
      MPI_Abort(MPI_COMM_WORLD, 1);                                                        \
    }                                                                                      \
  } while (0)

// A part is small enough that its registration stays in the cache.
enum { kMiB = 1 << 20, kPart = 256 << 10 };

static const MPI_Comm world = MPI_COMM_WORLD;
static int rank, size, partner;
static size_t largest;

static uint64_t WordAt(size_t index, int seed) { return (index + 1) * 0x9e3779b97f4a7c15 + seed; }

static void Fill(void* bytes, size_t length, int seed) {
  for (size_t i = 0; i < length / 8; ++i) ((uint64_t*)bytes)[i] = WordAt(i, seed);
}

static int Holds(const void* bytes, size_t length, int seed) {
  size_t i = 0;
  while (i < length / 8 && ((const uint64_t*)bytes)[i] == WordAt(i, seed)) ++i;
  return i == length / 8;
}

static char* Map(size_t length, int protection, int flags, int fd) {
  char* const mapping = mmap(NULL, length, protection, flags, fd, 0);
  REQUIRE(mapping != MAP_FAILED);
  return mapping;
}

static char* MapAnonymous(size_t length) {
  return Map(length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
}

static void Swap(const void* out, void* in, size_t length) {
  MPI_Sendrecv(out, length, MPI_BYTE, partner, 0, in, length, MPI_BYTE, partner, 0, world,
               MPI_STATUS_IGNORE);
}

// Each call sends other bytes, so a registration of pages that have gone gives a wrong result.
static void SwapNewBytes(char* out, char* in, size_t length) {
  static int seed = 0;
  seed += size;
  Fill(out, length, seed + rank);
  Swap(out, in, length);
  REQUIRE(Holds(in, length, seed + partner));
}

static void Largest(void) {
  if (rank > 1) return;
  char* const buffer = MapAnonymous(largest);
  if (rank == 0) {
    Fill(buffer, largest, 1);
    MPI_Send(buffer, largest, MPI_BYTE, 1, 0, world);
  } else {
    MPI_Recv(buffer, largest, MPI_BYTE, 0, 0, world, MPI_STATUS_IGNORE);
    REQUIRE(Holds(buffer, largest, 1));
  }
  munmap(buffer, largest);
}

// What each rank sends, and what it receives, is more than it may pin.
static void AllToAll(void) {
  const size_t each = 12 * kMiB / size & ~7;
  char *out = malloc(each * size), *in = malloc(each * size);
  REQUIRE(out && in);
  for (int to = 0; to < size; ++to) Fill(out + to * each, each, rank * size + to);
  MPI_Alltoall(out, each, MPI_BYTE, in, each, MPI_BYTE, world);
  for (int from = 0; from < size; ++from)
    REQUIRE(Holds(in + from * each, each, from * size + rank));
  free(out);
  free(in);
}

// As a library beside MPI would open one, here while MPI's endpoint has filled its cache.
static void SecondEndpoint(void) {
  enum { kLength = 8 * kMiB };
  char *out = MapAnonymous(kLength), *in = MapAnonymous(kLength);
  SwapNewBytes(out, in, kLength);

  struct fi_info *hints = fi_allocinfo(), *info;
  hints->caps = FI_MSG;
  hints->fabric_attr->prov_name = strdup("xrcm");
  REQUIRE(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &info) == 0);
  struct fid_fabric* fabric;
  struct fid_domain* domain;
  struct fid_av* av;
  struct fid_cq* cq;
  struct fid_ep* ep;
  REQUIRE(fi_fabric(info->fabric_attr, &fabric, NULL) == 0);
  REQUIRE(fi_domain(fabric, info, &domain, NULL) == 0);
  REQUIRE(fi_av_open(domain, &(struct fi_av_attr){0}, &av, NULL) == 0);
  REQUIRE(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &cq, NULL) == 0);
  REQUIRE(fi_endpoint(domain, info, &ep, NULL) == 0);
  REQUIRE(fi_ep_bind(ep, &av->fid, 0) == 0);
  REQUIRE(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV) == 0);
  REQUIRE(fi_enable(ep) == 0);

  char name[256], partners_name[256];
  size_t name_length = sizeof(name);
  fi_addr_t address;
  REQUIRE(fi_getname(&ep->fid, name, &name_length) == 0);
  Swap(name, partners_name, name_length);
  REQUIRE(fi_av_insert(av, partners_name, 1, &address, 0, NULL) == 1);
  Fill(out, kLength, rank);
  REQUIRE(fi_recv(ep, in, kLength, NULL, FI_ADDR_UNSPEC, NULL) == 0);
  REQUIRE(fi_send(ep, out, kLength, NULL, address, NULL) == 0);
  for (int completed = 0; completed < 2;) {
    const ssize_t result = fi_cq_read(cq, &(struct fi_cq_entry){0}, 1);
    REQUIRE(result == 1 || result == -FI_EAGAIN);
    completed += result == 1;
  }
  REQUIRE(Holds(in, kLength, partner));
  SwapNewBytes(out, in, kLength);

  struct fid* const objects[] = {&ep->fid, &cq->fid, &av->fid, &domain->fid, &fabric->fid, NULL};
  for (struct fid* const* object = objects; *object; ++object) REQUIRE(fi_close(*object) == 0);
  fi_freeinfo(info);
  fi_freeinfo(hints);
  munmap(out, kLength);
  munmap(in, kLength);
}

// Linux refuses to pin some of these mappings. Which ones depends on its version.
static void Files(void) {
  enum { kLength = 2 * kMiB };
  const int fd = fileno(tmpfile());
  REQUIRE(ftruncate(fd, kLength) == 0);
  char* const memory = MapAnonymous(kLength);
  char* const writable = Map(kLength, PROT_READ | PROT_WRITE, MAP_SHARED, fd);
  SwapNewBytes(memory, writable, kLength);
  SwapNewBytes(writable, memory, kLength);

  const int sharings[] = {MAP_SHARED, MAP_PRIVATE};
  for (int i = 0; i < 2; ++i) {
    Fill(writable, kLength, rank + i);
    char* const read_only = Map(kLength, PROT_READ, sharings[i], fd);
    Swap(read_only, memory, kLength);
    REQUIRE(Holds(memory, kLength, partner + i));
    munmap(read_only, kLength);
  }
  Fill(memory, kLength, rank);
  REQUIRE(mprotect(memory, kLength, PROT_READ) == 0);
  Swap(memory, writable, kLength);
  REQUIRE(Holds(writable, kLength, partner));
  munmap(writable, kLength);
  munmap(memory, kLength);
}

static void Mremap(void) {
  size_t length = 5 * kPart;
  char* mapping = MapAnonymous(length);
  const size_t lengths[] = {64 * kPart, 8 * kPart, 8 * kPart, 9 * kPart};
  for (int i = 0; i < 4; ++i) {
    SwapNewBytes(mapping + kPart, mapping + 3 * kPart, kPart);
    // It grows, shrinks, moves to a given address, and grows again.
    mapping = lengths[i] != length ? mremap(mapping, length, lengths[i], MREMAP_MAYMOVE)
                                   : mremap(mapping, length, length, MREMAP_MAYMOVE | MREMAP_FIXED,
                                            MapAnonymous(length));
    REQUIRE(mapping != MAP_FAILED);
    length = lengths[i];
    SwapNewBytes(mapping + length - kPart, mapping, kPart);
  }
  munmap(mapping, length);

  char* const whole = MapAnonymous(2 * kPart);
  SwapNewBytes(whole, whole + kPart, kPart);
  mapping = mremap(whole, 2 * kPart, 16 * kPart, MREMAP_MAYMOVE);
  REQUIRE(mapping != MAP_FAILED);
  SwapNewBytes(mapping, mapping + kPart, kPart);
  munmap(mapping, 16 * kPart);
}

// For the two largest sizes, malloc always uses a mapping of its own.
static void Realloc(void) {
  const size_t lengths[] = {3 * kPart, 9 * kPart, 4 * kPart, 40 * kMiB, 80 * kMiB, 3 * kPart};
  char* block = NULL;
  for (int i = 0; i < 6; ++i) {
    REQUIRE((block = realloc(block, lengths[i])) != NULL);
    REQUIRE(i == 0 || Holds(block, kPart, i));
    SwapNewBytes(block + kPart, block + 2 * kPart, kPart);
    Fill(block, kPart, i + 1);
  }
  free(block);
}

static void Madvise(void) {
  char* const mapping = MapAnonymous(2 * kPart);
  SwapNewBytes(mapping, mapping + kPart, kPart);
  const int advice[] = {MADV_DONTNEED, MADV_FREE};
  for (int i = 0; i < 2; ++i) {
    REQUIRE(madvise(mapping, 2 * kPart, advice[i]) == 0);
    SwapNewBytes(mapping, mapping + kPart, kPart);
    REQUIRE(madvise(mapping + kPart / 2, kPart, advice[i]) == 0);
    SwapNewBytes(mapping, mapping + kPart, kPart);
  }
  munmap(mapping, 2 * kPart);
}

// The child keeps the bytes that it was born with, while the parent goes on using the buffers.
static void Fork(void) {
  char* const mapping = MapAnonymous(2 * kPart);
  Fill(mapping, kPart, rank);
  Swap(mapping, mapping + kPart, kPart);
  int parent_is_done[2];
  REQUIRE(pipe(parent_is_done) == 0);
  const pid_t child = fork();
  REQUIRE(child >= 0);
  if (child == 0) {
    close(parent_is_done[1]);
    _exit(!(read(parent_is_done[0], &(char){0}, 1) == 0 && Holds(mapping, kPart, rank) &&
            Holds(mapping + kPart, kPart, partner) && munmap(mapping, 2 * kPart) == 0));
  }
  SwapNewBytes(mapping, mapping + kPart, kPart);
  close(parent_is_done[1]);
  int status;
  REQUIRE(waitpid(child, &status, 0) == child && status == 0);
  SwapNewBytes(mapping, mapping + kPart, kPart);
  munmap(mapping, 2 * kPart);
}

static void Run(const char* name, void (*check)(void)) {
  check();
  MPI_Barrier(world);
  if (rank == 0) printf("%s ok\n", name);
  fflush(stdout);
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(world, &rank);
  MPI_Comm_size(world, &size);
  REQUIRE(argc == 2 && size % 2 == 0);
  largest = (size_t)atoi(argv[1]) * kMiB;
  partner = rank ^ 1;
  Run("largest", Largest);
  Run("all-to-all", AllToAll);
  Run("second-endpoint", SecondEndpoint);
  Run("files", Files);
  Run("mremap", Mremap);
  Run("realloc", Realloc);
  Run("madvise", Madvise);
  Run("fork", Fork);
  MPI_Finalize();
  return 0;
}
