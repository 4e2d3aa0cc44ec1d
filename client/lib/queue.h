// An XRC SRQ whose number the daemon has confirmed is not in quarantine. Any thread may call it.
#ifndef CLIENT_LIB_QUEUE_H_
#define CLIENT_LIB_QUEUE_H_

#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "client/lib/domain.h"

namespace xrcm::client {

class Queue final : public xrcm_queue {
 public:
  static Result<std::unique_ptr<Queue>> Create(Domain& domain, const xrcm_queue_options& options);
  // After a success, all that is left is to delete it.
  Status Destroy();
  // The same, without waiting for the daemon.
  Status Abandon();

  Status Publish(QueueKey key, std::string data);
  Result<xrcm_address> address();

  const verbs::XrcSrq& srq() const { return srq_; }
  const verbs::Cq& cq() const { return cq_; }

 private:
  explicit Queue(Domain& domain) : hold_(domain, Domain::Hold::kQueue), domain_(domain) {}
  Status CreateCleanSrq(const verbs::Pd& pd, const verbs::SrqOptions& sizes);
  Status DestroySrq();

  // First, so that the domain cannot be closed until the SRQ and the CQ have been destroyed.
  const Domain::Hold hold_;
  Domain& domain_;
  verbs::Cq cq_;
  verbs::XrcSrq srq_;
  uint64_t incarnation_ = 0;

  std::mutex mutex_;
  std::optional<QueueKey> key_;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_QUEUE_H_
