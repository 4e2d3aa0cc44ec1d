#include "client/lib/counters.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstddef>

#include "proto/counter_file.h"

namespace xrcm::client {
namespace {

// The runtime's reference lies behind the values, on a page that is never shared.
struct CounterMapping {
  xrcm_counters values;
  std::shared_ptr<Counters> owner;
};

CounterMapping& MappingOf(xrcm_counters* values) {
  return *reinterpret_cast<CounterMapping*>(values);
}

void* MapPrivately(size_t bytes) {
  return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

// What was written before is visible to a daemon that reads the new value.
void StoreLast(uint64_t& field, uint64_t value) {
  std::atomic_ref(field).store(value, std::memory_order_release);
}

// A domain is lost on one of the library's threads, while the runtime may be counting with plain
// writes. Each word is read whole, so the race can only lose a count, and TSan need not report it.
[[gnu::no_sanitize("thread")]] void CopyWords(void* to, const void* from, size_t bytes) {
  for (size_t i = 0; i < bytes / sizeof(uint64_t); ++i) {
    static_cast<uint64_t*>(to)[i] = static_cast<const volatile uint64_t*>(from)[i];
  }
}

}  // namespace

Result<xrcm_counters*> Counters::Create() {
  auto counters = std::make_shared<Counters>();
  void* const mapping = MapPrivately(sizeof(CounterMapping));
  if (mapping == MAP_FAILED) return SystemError(errno, "create counters");
  auto* const values = static_cast<xrcm_counters*>(mapping);
  values->node_count = counters->node_count_;
  counters->values_ = values;
  std::construct_at(&MappingOf(values).owner, std::move(counters));
  return values;
}

void Counters::Destroy(xrcm_counters* values) {
  // Moved out first, because the destructor unmaps it.
  const std::shared_ptr<Counters> last = std::move(MappingOf(values).owner);
}

const std::shared_ptr<Counters>& Counters::Of(xrcm_counters* values) {
  return MappingOf(values).owner;
}

Counters::~Counters() {
  if (values_ == nullptr) return;
  if (shared_ && !inherited()) StoreLast(values_->client_id, 0);
  munmap(values_, sizeof(CounterMapping));
}

Status Counters::Share(int domain_file, uint32_t slot, uint64_t client_id) {
  const std::lock_guard lock(mutex_);
  if (shared_) return Error{EBUSY, "share counters: another domain shares them already"};
  // A domain that release 0.1.0 made keeps its empty file through an upgrade.
  struct stat file{};
  if (slot == 0 || fstat(domain_file, &file) != 0 ||
      file.st_size < protocol::CounterSlotOffset(slot) + protocol::kCounterSlotBytes) {
    return Error{EOPNOTSUPP,
                 "share counters: xrcmd has no room for them. The domain has very many clients, "
                 "or dates from release 0.1.0"};
  }
  void* const mapping = mmap(nullptr, sizeof(xrcm_counters), PROT_READ | PROT_WRITE, MAP_SHARED,
                             domain_file, protocol::CounterSlotOffset(slot));
  if (mapping == MAP_FAILED || !MoveInto(mapping)) return SystemError(errno, "share counters");
  shared_ = true;
  StoreLast(values_->client_id, client_id);
  return {};
}

void Counters::StopSharing() {
  const std::lock_guard lock(mutex_);
  void* const mapping = MapPrivately(sizeof(xrcm_counters));
  if (mapping == MAP_FAILED || !MoveInto(mapping)) return;
  shared_ = false;
  StoreLast(values_->client_id, 0);
}

bool Counters::MoveInto(void* mapping) {
  constexpr size_t kBytes = sizeof(xrcm_counters);
  CopyWords(mapping, values_, offsetof(xrcm_counters, nodes) + node_count_ * sizeof(xrcm_traffic));
  // UCX up to 1.13 replaces mremap in an MPI rank, with a function that drops the last argument.
  if (syscall(SYS_mremap, mapping, kBytes, kBytes, MREMAP_MAYMOVE | MREMAP_FIXED, values_) != -1) {
    return true;
  }
  munmap(mapping, kBytes);
  return false;
}

xrcm_traffic& Counters::FindOrAddNode(std::string_view node) {
  xrcm_traffic& others = values_->nodes[0];
  if (node.empty() || node.size() >= XRCM_COUNTED_NAME_SIZE || inherited()) return others;
  const std::lock_guard lock(mutex_);
  for (size_t i = 1; i < node_count_; ++i) {
    xrcm_traffic& entry = values_->nodes[i];
    if (entry.node[node.size()] == '\0' && node == std::string_view(entry.node, node.size())) {
      return entry;
    }
  }
  if (node_count_ == XRCM_COUNTED_NODES) return others;
  // The slot's last client may have left an entry here.
  xrcm_traffic& entry = values_->nodes[node_count_] = {};
  node.copy(entry.node, node.size());
  StoreLast(values_->node_count, ++node_count_);
  return entry;
}

}  // namespace xrcm::client
