// A memory region that outlives its mapping. An adapter keeps to the old pages and softhca fails
// the request, so these tests allow both. Neither may reach the new pages.

#include <malloc.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#include <thread>

#include "tests/conformance/mapping.h"
#include "tests/conformance/verbs/fixtures.h"

namespace conformance {
namespace {

class Remapping : public TwoEnds {
 protected:
  static constexpr char kOld = 'o', kNew = 'n', kSent = 's';

  void Register(char* start, size_t length) {
    std::fill_n(start, length, kOld);
    mr_ = Require(ibv_reg_mr(b_.pd, start, length, kAllAccess), "ibv_reg_mr");
  }

  static void MapAt(char* page, int flag = MAP_FIXED_NOREPLACE) {
    Require(mmap(page, kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flag, -1, 0) ==
                page,
            "map new pages");
  }

  // Through the region, from `a_`.
  ibv_wc_status Access(ibv_wr_opcode opcode, const char* address) {
    Link link(a_, b_, IBV_QPT_RC);
    link.remote = {.rkey = mr_->rkey, .address = reinterpret_cast<uintptr_t>(address)};
    a_.buffer[0] = kSent;
    return link.Connect().Run({.opcode = opcode, .length = 1});
  }

  // Tries the address as the target and the source of both remote and local accesses.
  void ExpectUnreachable(char* address) {
    ASSERT_EQ(*address, 0) << "the page was not replaced";
    *address = kNew;
    Access(IBV_WR_RDMA_READ, address);
    EXPECT_NE(a_.buffer[0], kNew) << "a remote read";
    Access(IBV_WR_RDMA_WRITE, address);
    EXPECT_EQ(*address, kNew) << "a remote write";

    ibv_sge sge = {reinterpret_cast<uintptr_t>(address), 1, mr_->lkey};
    Link(b_, a_, IBV_QPT_RC).Connect().Run({.opcode = IBV_WR_RDMA_WRITE, .sges = {sge}});
    EXPECT_NE(a_.buffer[0], kNew) << "a local read";
    Link in(a_, b_, IBV_QPT_RC);
    ibv_recv_wr receive = {.sg_list = &sge, .num_sge = 1}, *bad;
    ASSERT_EQ(ibv_post_srq_recv(in.srq, &receive, &bad), 0);
    in.Connect().Run({.length = 1});
    Next(b_.cq);
    EXPECT_EQ(*address, kNew) << "a receive";
  }

  void ExpectReachable(char* address) {
    EXPECT_EQ(Access(IBV_WR_RDMA_WRITE, address), IBV_WC_SUCCESS);
    EXPECT_EQ(*address, kSent);
  }

  // Registers three pages, has the middle one replaced, and checks all three.
  void ReplaceMiddlePage(const std::function<void(char* page)>& replace) {
    const Mapping memory(3);
    Register(memory.at(0), 3 * kPage);
    replace(memory.at(1));
    ExpectUnreachable(memory.at(1));
    ExpectReachable(memory.at(1) - 1);
    ExpectReachable(memory.at(2));
  }

  ibv_mr* mr_;
};

TEST_F(Remapping, Munmap) {
  ReplaceMiddlePage([](char* page) {
    munmap(page, kPage);
    MapAt(page);
  });
}

TEST_F(Remapping, MunmapBySystemCallNumber) {
  ReplaceMiddlePage([](char* page) {
    syscall(SYS_munmap, page, kPage);
    MapAt(page);
  });
}

TEST_F(Remapping, MapFixed) {
  ReplaceMiddlePage([](char* page) { MapAt(page, MAP_FIXED); });
}

TEST_F(Remapping, MadviseDontneed) {
  ReplaceMiddlePage([](char* page) { madvise(page, kPage, MADV_DONTNEED); });
}

TEST_F(Remapping, MremapAway) {
  ReplaceMiddlePage([](char* page) {
    munmap(mremap(page, kPage, 2 * kPage, MREMAP_MAYMOVE), 2 * kPage);
    MapAt(page);
  });
}

TEST_F(Remapping, MremapOnto) {
  ReplaceMiddlePage([](char* page) {
    const Mapping other(1);
    mremap(other.at(0), kPage, kPage, MREMAP_MAYMOVE | MREMAP_FIXED, page);
  });
}

TEST_F(Remapping, Shmdt) {
  const int segment = shmget(IPC_PRIVATE, kPage, 0600);
  auto* page = static_cast<char*>(shmat(segment, nullptr, 0));
  ASSERT_EQ(shmctl(segment, IPC_RMID, nullptr), 0);
  Register(page, kPage);
  ASSERT_EQ(shmdt(page), 0);
  MapAt(page);
  ExpectUnreachable(page);
  munmap(page, kPage);
}

TEST_F(Remapping, ASharedMappingKeepsItsPagesThroughMadviseDontneed) {
  const Mapping memory(1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS);
  Register(memory.at(0), kPage);
  ASSERT_EQ(madvise(memory.at(0), kPage, MADV_DONTNEED), 0);
  ExpectReachable(memory.at(0));
}

// These are about glibc's allocator, which ASan replaces.
#ifndef __SANITIZE_ADDRESS__

class Freeing : public Remapping {
 protected:
  static constexpr size_t kBlock = 100 << 10, kMappedBlock = 2 << 20;

  // Fixed thresholds, where glibc would adapt them to the tests before.
  Freeing() {
    mallopt(M_MMAP_THRESHOLD, kMappedBlock);
    mallopt(M_TRIM_THRESHOLD, kBlock);
  }

  static std::vector<char*> Allocate(size_t count) {
    std::vector<char*> blocks(count);
    for (char*& block : blocks) block = static_cast<char*>(std::malloc(kBlock));
    return blocks;
  }

  // Has the calling thread's heap shrink from under a registered block, and grow again.
  void ShrinkHeap() {
    std::vector<char*> blocks = Allocate(200);
    // A hole, so that what the registration allocates does not come to lie at the heap's end.
    std::free(std::exchange(blocks[100], nullptr));
    char* address = blocks[190] + kBlock / 2;
    Register(blocks[190], kBlock);
    // It is not the last block, so its pages are dropped by the free of another.
    for (char* block : blocks) std::free(block);
    blocks = Allocate(300);
    ExpectUnreachable(address);
    for (char* block : blocks) std::free(block);
  }

  // Far larger than any hole that the tests before have left in the heap.
  static char* MappedBlock() { return static_cast<char*>(std::malloc(32 * kMappedBlock)); }
  static char* PageIn(const char* block) {
    return reinterpret_cast<char*>((reinterpret_cast<uintptr_t>(block) / kPage + 2) * kPage);
  }
};

TEST_F(Freeing, ABlockWithAMappingOfItsOwn) {
  char* block = MappedBlock();
  char* page = PageIn(block);
  Register(page, kPage);
  std::free(block);
  MapAt(page);
  ExpectUnreachable(page);
  munmap(page, kPage);
}

TEST_F(Freeing, ReallocOfSuchABlock) {
  char* block = MappedBlock();
  char* page = PageIn(block);
  Register(page, kPage);
  block = static_cast<char*>(std::realloc(block, 1));
  MapAt(page);
  ExpectUnreachable(page);
  munmap(page, kPage);
  std::free(block);
}

TEST_F(Freeing, TheEndOfTheMainHeap) { ShrinkHeap(); }

TEST_F(Freeing, TheEndOfAThreadsHeap) {
  std::thread([this] { ShrinkHeap(); }).join();
}

TEST_F(Freeing, ABlockKeepsItsPagesUntilMallocTrim) {
  // The first hundred fill the heap's holes, so this one has neighbours that stay.
  const std::vector<char*> blocks = Allocate(200);
  char* page = PageIn(blocks[190]);
  Register(page, kPage);
  const auto free_and_take_back = [block = blocks[190]](bool trim) {
    const auto address = reinterpret_cast<uintptr_t>(block);
    std::free(block);
    if (trim) malloc_trim(0);
    return reinterpret_cast<uintptr_t>(std::malloc(kBlock)) == address;
  };
  ASSERT_TRUE(free_and_take_back(/*trim=*/false));
  ExpectReachable(page);
  ASSERT_TRUE(free_and_take_back(/*trim=*/true));
  ExpectUnreachable(page);
  for (char* block : blocks) std::free(block);
}

#endif

}  // namespace
}  // namespace conformance
