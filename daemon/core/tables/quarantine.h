// The SRQ numbers that one domain may not use for a new queue yet, with their rows.
//
// A device reuses the number of a destroyed SRQ at once, while a sender may not have heard that the
// queue was withdrawn. Such a sender can only use a receive QP that is older than the withdrawal
// (see `Epoch` in types.proto). So the number stays here until all those QPs have stopped. The
// Domain owns the quarantine. Loop thread only.
#ifndef DAEMON_CORE_TABLES_QUARANTINE_H_
#define DAEMON_CORE_TABLES_QUARANTINE_H_

#include <map>

#include "daemon/core/environment.h"

namespace xrcm::daemon {

class Quarantine {
 public:
  Quarantine(Environment& env, DomainId domain) : env_(env), domain_(domain) {}

  // Maps a withdrawal to the withdrawn queue's SRQ number. A domain counts its withdrawals from 1.
  const std::map<uint64_t, uint32_t>& all() const { return srqns_; }
  size_t size() const { return srqns_.size(); }
  bool Contains(uint32_t srqn) const;

  void Add(uint64_t withdrawal, uint32_t srqn);
  // Frees the numbers of this withdrawal and of all earlier ones.
  void ReleaseThrough(uint64_t withdrawal);

  // Returns false for a row that is damaged, or is later than the domain's last withdrawal.
  bool Restore(const Row& row, uint64_t last_withdrawal);

 private:
  Environment& env_;
  const DomainId domain_;
  std::map<uint64_t, uint32_t> srqns_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_TABLES_QUARANTINE_H_
