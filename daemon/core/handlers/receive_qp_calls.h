// The calls with which a client manages receive QPs itself, instead of through an endpoint. Node
// owns it. Loop thread only.
#ifndef DAEMON_CORE_HANDLERS_RECEIVE_QP_CALLS_H_
#define DAEMON_CORE_HANDLERS_RECEIVE_QP_CALLS_H_

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "daemon/core/handlers/qp_lifecycle.h"

namespace xrcm::daemon {

class ReceiveQpCalls {
 public:
  ReceiveQpCalls(Environment& env, DomainTable& domains, QpLifecycle& lifecycle)
      : env_(env), domains_(domains), lifecycle_(lifecycle) {}

  void Handle(const ClientCall& call, const v1::CreateReceiveQpRequest& request);
  void Handle(const ClientCall& call, const v1::ModifyReceiveQpRequest& request);
  void Handle(const ClientCall& call, const v1::QueryReceiveQpRequest& request);
  void Handle(const ClientCall& call, const v1::RegisterReceiveQpRequest& request);
  void Handle(const ClientCall& call, const v1::UnregisterReceiveQpRequest& request);

  bool idle() const { return repeated_creates_.empty(); }

 private:
  using RequestKey = std::pair<ClientId, uint64_t>;  // A client and its request id.

  std::optional<QpId> FindQpOrFail(const ClientCall& call, uint32_t qpn);
  void OnQpCreated(QpRef ref, RequestKey request, CallId call, const Result<uint32_t>& created);
  void AnswerCreate(CallId call, const Result<uint32_t>& qpn);
  // Waits for the QP to stop if the client held its last registration.
  void AnswerUnregister(const ClientCall& call, QpId id);

  Environment& env_;
  DomainTable& domains_;
  QpLifecycle& lifecycle_;
  // An entry for each create that is under way and has a request id, with the calls that repeat it.
  std::map<RequestKey, std::vector<CallId>> repeated_creates_;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_CORE_HANDLERS_RECEIVE_QP_CALLS_H_
