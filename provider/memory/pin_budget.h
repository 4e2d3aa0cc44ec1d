// Shares out the memory that the process may pin (`ulimit -l`) among all its endpoints. Whatever
// pins memory makes a claim first. A claim that does not fit evicts idle registrations from the
// caches, whichever endpoint they belong to. A process has one. Any thread may call it.

#ifndef PROVIDER_MEMORY_PIN_BUDGET_H_
#define PROVIDER_MEMORY_PIN_BUDGET_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

#include "provider/memory/region.h"

namespace xrcm::ofi {

class PinBudget {
 public:
  static constexpr size_t kNoLimit = SIZE_MAX;

  enum class Use {
    // An endpoint cannot work without these two, so their claims are never refused.
    kEndpoint,  // Its CQ, its SRQ and its first packet buffers.
    kSendQueues,
    // Packet buffers that are added under load.
    kMoreReceiveBuffers,
    kMoreBounceBuffers,
    // Memory that the application has opened to RMA. It stays until the application closes it.
    kExposed,
    // The application's buffers, in use or cached.
    kMessages,
    // Those of kMessages that wait for a matching receive. They have been claimed once already, so
    // this counts only against its own share.
    kUnmatchedMessages,
  };

  // Bytes that count against the budget for as long as this lives. False if it was refused.
  class Claim {
   public:
    Claim() = default;
    Claim(Claim&& other) noexcept { *this = std::move(other); }
    Claim& operator=(Claim&& other) noexcept {
      std::swap(counter_, other.counter_);
      std::swap(bytes_, other.bytes_);
      return *this;
    }
    ~Claim() {
      if (counter_ != nullptr) *counter_ -= bytes_;
    }

    explicit operator bool() const { return counter_ != nullptr; }

   private:
    friend class PinBudget;

    Claim(std::atomic<size_t>& counter, size_t bytes) : counter_(&counter), bytes_(bytes) {
      counter += bytes;
    }

    std::atomic<size_t>* counter_ = nullptr;
    size_t bytes_ = 0;
  };

  class Cache {
   public:
    // Deregisters regions that no transfer uses, the oldest first, until it has freed `bytes` or
    // has none left. Gives the bytes freed. Any thread calls it, with the budget's lock held.
    virtual size_t EvictIdle(size_t bytes) = 0;

   protected:
    ~Cache() = default;
  };

  static PinBudget& Get();

  // There is no limit until this is called.
  void SetLimit(size_t bytes) { limit_ = bytes; }
  size_t limit() const { return limit_; }
  size_t claimed(Use use) const { return claimed_[static_cast<size_t>(use)]; }
  // What the endpoints and their send queues leave for all other uses.
  size_t spare() const;
  // The most that one registration of a message should cover, if each of so many rails pins it.
  size_t largest_piece(size_t rails = 1) const;

  // Call the rest without any lock that a cache's EvictIdle takes.

  void AddCache(Cache& cache);
  void RemoveCache(Cache& cache);

  Claim TryClaim(Use use, size_t bytes);
  // For when the device finds the limit reached although a claim was granted, as it does once the
  // application has pinned much of its own. False if there was nothing to evict.
  bool EvictAllIdle();
  // Registers a range that has been claimed. Null, with errno set, if the device refuses even with
  // the caches emptied.
  Region RegisterClaimed(MemoryDevice& device, PageRange range, Access access,
                         uint64_t remote_offset = 0);

  // Records that the limit kept so many bytes of a message from being pinned, or from staying
  // pinned. Once that adds up to more than an accident, the user is told, once.
  void NoteSlowdown(size_t bytes);

 private:
  static constexpr size_t kUses = static_cast<size_t>(Use::kUnmatchedMessages) + 1;

  size_t ceiling() const;
  size_t ShareOf(Use use) const;
  size_t BytesOverCeiling(size_t wanted) const;
  size_t EvictIdle(size_t bytes);

  std::atomic<size_t> limit_ = kNoLimit;
  // Under a limit they rise only with the mutex held. They fall without it.
  std::array<std::atomic<size_t>, kUses> claimed_ = {};
  std::atomic<size_t> slowed_bytes_ = 0;
  std::atomic<bool> warned_ = false;

  std::mutex mutex_;
  std::vector<Cache*> caches_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_MEMORY_PIN_BUDGET_H_
