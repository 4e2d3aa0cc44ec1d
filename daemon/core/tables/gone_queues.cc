#include "daemon/core/tables/gone_queues.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace xrcm::daemon {
namespace {

// A client's stream holds a limited number of events, so a burst must not make many small ones.
constexpr Time kBetweenBatches = std::chrono::milliseconds(10);
constexpr size_t kMostQueuesPerBatch = 4096;
constexpr size_t kBitsPerWord = 64;

}  // namespace

void GoneQueues::AddReader(Readers& readers, ClientId client) {
  const auto [entry, added] = bit_of_.try_emplace(client);
  if (added) {
    entry->second = std::ranges::find(by_bit_, ClientId{}, &Reader::client) - by_bit_.begin();
    if (entry->second == by_bit_.size()) by_bit_.emplace_back();
    by_bit_[entry->second].client = client;
  }
  const size_t word = entry->second / kBitsPerWord;
  if (readers.size() <= word) readers.resize(word + 1);
  readers[word] |= uint64_t{1} << entry->second % kBitsPerWord;
}

void GoneQueues::RemoveReader(ClientId client) {
  if (const auto entry = bit_of_.extract(client)) by_bit_[entry.mapped()] = {};
}

void GoneQueues::Report(const std::string& node, uint64_t incarnation, const Readers& readers) {
  for (size_t word = 0; word < readers.size(); ++word) {
    for (uint64_t bits = readers[word]; bits != 0; bits &= bits - 1) {
      Reader& reader = by_bit_[word * kBitsPerWord + std::countr_zero(bits)];
      if (reader.client == ClientId{}) continue;
      auto& nodes = *reader.unsent.mutable_nodes();
      if (nodes.empty() || nodes.rbegin()->node() != node) nodes.Add()->set_node(node);
      nodes.rbegin()->add_incarnations(incarnation);
      if (++reader.unsent_count == kMostQueuesPerBatch) SendBatch(reader);
    }
  }
  if (readers.empty() || next_batch_ != TimerId{}) return;
  next_batch_ = env_.RunAt(std::max(env_.now(), quiet_at_), [this] { SendBatches(); });
}

void GoneQueues::SendBatches() {
  next_batch_ = {};
  quiet_at_ = env_.now() + kBetweenBatches;
  for (Reader& reader : by_bit_) {
    if (reader.unsent_count != 0) SendBatch(reader);
  }
}

void GoneQueues::SendBatch(Reader& reader) {
  v1::Event event;
  event.mutable_queues_gone()->Swap(&reader.unsent);
  reader.unsent_count = 0;
  clients_.Notify(reader.client, std::move(event));
}

}  // namespace xrcm::daemon
