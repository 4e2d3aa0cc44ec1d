// Finds the connection of a completion by its QP number, in a few instructions. For the endpoint's
// thread.
#ifndef CLIENT_LIB_ENDPOINT_QP_TABLE_H_
#define CLIENT_LIB_ENDPOINT_QP_TABLE_H_

#include <cstdint>
#include <utility>
#include <vector>

namespace xrcm::client {

class Connection;

// Open addressing, at most a quarter full. Devices number their QPs densely, so the number is its
// own hash.
class QpTable {
 public:
  Connection* Find(uint32_t qpn) const {
    for (uint32_t at = qpn;; ++at) {
      const Entry& entry = entries_[at & mask_];
      if (entry.qpn == qpn || entry.connection == nullptr) [[likely]]
        return entry.connection;
    }
  }

  void Insert(uint32_t qpn, Connection* connection) {
    if (4 * ++count_ > entries_.size()) Rebuild(2 * entries_.size());
    Place({qpn, connection});
  }

  void Erase(const Connection* connection) {
    for (Entry& entry : entries_) {
      if (entry.connection == connection) entry = {};
    }
    --count_;
    Rebuild(entries_.size());
  }

 private:
  struct Entry {
    uint32_t qpn = 0;
    Connection* connection = nullptr;
  };

  void Place(const Entry& entry) {
    uint32_t at = entry.qpn;
    while (entries_[at & mask_].connection != nullptr) ++at;
    entries_[at & mask_] = entry;
  }

  void Rebuild(size_t size) {
    const std::vector<Entry> old = std::exchange(entries_, std::vector<Entry>(size));
    mask_ = static_cast<uint32_t>(size - 1);
    for (const Entry& entry : old) {
      if (entry.connection != nullptr) Place(entry);
    }
  }

  static constexpr uint32_t kFirstSize = 256;

  std::vector<Entry> entries_ = std::vector<Entry>(kFirstSize);
  uint32_t mask_ = kFirstSize - 1;
  size_t count_ = 0;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_QP_TABLE_H_
