// No registration outlives the pages that it pinned. softhca pins nothing, so it would deliver the
// right bytes through a stale one; these tests watch the provider's verbs calls instead.

#include <dlfcn.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "tests/mpi/pair.h"

namespace {

std::atomic<int> registrations_made = 0;
std::atomic<int> registrations_ended = 0;

}  // namespace

// The program exports these, so the provider finds them before the device's.
extern "C" void* ibv_reg_mr_iova2(void* pd, void* start, size_t size, uint64_t iova, int access) {
  static const auto next =
      reinterpret_cast<decltype(&ibv_reg_mr_iova2)>(dlsym(RTLD_NEXT, __func__));
  ++registrations_made;
  return next(pd, start, size, iova, access);
}

// Which of the two a call of the ibv_reg_mr macro reaches depends on the optimiser.
extern "C" void* ibv_reg_mr(void* pd, void* start, size_t size, int access) {
  return ibv_reg_mr_iova2(pd, start, size, reinterpret_cast<uintptr_t>(start), access);
}

extern "C" int ibv_dereg_mr(void* mr) {
  static const auto next = reinterpret_cast<decltype(&ibv_dereg_mr)>(dlsym(RTLD_NEXT, __func__));
  ++registrations_ended;
  return next(mr);
}

namespace ofi_test {
namespace {

constexpr size_t kMapped = 1 << 20;

char* Map(void* at, size_t size, int flags = MAP_PRIVATE) {
  return static_cast<char*>(mmap(at, size, PROT_READ | PROT_WRITE,
                                 flags | MAP_ANONYMOUS | (at != nullptr ? MAP_FIXED : 0), -1, 0));
}

class Registration : public Pair {
 protected:
  void SetUp() override {
    const long watch = syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY);
    ASSERT_GE(watch, 0) << "these tests need the userfaultfd system call: " << strerror(errno);
    close(static_cast<int>(watch));
    Pair::SetUp();
    Transfer();
  }
  void TearDown() override {
    munmap(out, kMapped);
    munmap(in, kMapped);
  }

  // Gives the number of registrations that it took.
  int Transfer() {
    const int before = registrations_made;
    std::memset(out, ++fill_, kMapped);
    Check(fi_trecv(receiver->ep, in, kMapped, nullptr, from_sender, 1, 0, in), "fi_trecv");
    Check(fi_tsend(sender->ep, out, kMapped, nullptr, to_receiver, 1, out), "fi_tsend");
    Success(receiver, in);
    Success(sender, out);
    EXPECT_EQ(std::memcmp(in, out, kMapped), 0);
    return registrations_made - before;
  }

  char* out = Map(nullptr, kMapped);
  char* in = Map(nullptr, kMapped);

 private:
  int fill_ = 0;
};

TEST_F(Registration, IsReusedUntilItsPagesChange) {
  void (*const changes[])(char*) = {
      [](char* at) { Map(at, kMapped); },
      [](char* at) { Map(at + kMapped / 2, getpagesize()); },
      [](char* at) { munmap(at, kMapped), Map(at, kMapped); },
      [](char* at) { syscall(SYS_munmap, at, kMapped), Map(at, kMapped); },
      [](char* at) { madvise(at, getpagesize(), MADV_DONTNEED); },
      [](char* at) {
        mremap(Map(nullptr, kMapped), kMapped, kMapped, MREMAP_MAYMOVE | MREMAP_FIXED, at);
      },
      [](char* at) {
        void* const moved = Map(nullptr, kMapped);
        mremap(at, kMapped, kMapped, MREMAP_MAYMOVE | MREMAP_FIXED, moved);
        Map(at, kMapped);
        munmap(moved, kMapped);
      }};
  for (const auto& change : changes) {
    for (char* const buffer : {out, in}) {
      EXPECT_EQ(Transfer(), 0) << &change - changes;
      change(buffer);
      EXPECT_EQ(Transfer(), 1) << &change - changes;
    }
  }
}

TEST_F(Registration, OfSharedMemoryIsNeverKept) {
  Map(out, kMapped, MAP_SHARED);
  EXPECT_EQ(Transfer(), 1);
  const int ended = registrations_ended;
  EXPECT_EQ(Transfer(), 1);
  EXPECT_EQ(registrations_ended - ended, 1);
}

TEST_F(Registration, OfFreedMemoryEndsWithoutAnotherCall) {
  const int ended = registrations_ended;
  Map(out, kMapped);
  Map(in, kMapped);
  Await([&] { return registrations_ended - ended == 2; }, "both to end");
}

TEST_F(Registration, KeepsToItsLimit) {
  constexpr int kKept = 256, kBuffers = 300;
  const int alive = registrations_made - registrations_ended;
  const size_t stride = 4 * kLargestEager + getpagesize();
  char* const many = Map(nullptr, kBuffers * stride);
  for (char* buffer = many; buffer != many + kBuffers * stride; buffer += stride) {
    Check(fi_trecv(receiver->ep, in, kMapped, nullptr, from_sender, 1, 0, in), "fi_trecv");
    Check(fi_tsend(sender->ep, buffer, 2 * kLargestEager, nullptr, to_receiver, 1, buffer), "send");
    Success(receiver, in);
    Success(sender, buffer);
  }
  EXPECT_EQ(registrations_made - registrations_ended - alive, kKept - 1);  // It had one before.
  munmap(many, kBuffers * stride);
}

}  // namespace
}  // namespace ofi_test
