#include "daemon/core/handlers/teardown.h"

#include <set>

#include "daemon/core/describe.h"

namespace xrcm::daemon {

void Teardown::EndClient(Domain& domain, ClientId client, const char* how,
                         std::function<void()> done) {
  RemoveClient(domain, client, {});
  if (domain.clients.size() == 0) {
    return EndDomain(domain, StrCat("its last client ", how), std::move(done));
  }
  ReleaseQueuesAndQps(domain, client, std::move(done));
}

void Teardown::ExpelClient(Domain& domain, ClientId client, const std::string& reason,
                           std::function<void()> done) {
  RemoveClient(domain, client,
               Error{ESTALE, StrCat(Describe(domain.key()), " ended for this process on ",
                                    env_.node_name(), ": ", reason)});
  ReleaseQueuesAndQps(domain, client, std::move(done));
}

void Teardown::ReleaseQueuesAndQps(Domain& domain, ClientId client, std::function<void()> done) {
  queue_calls_.WithdrawQueuesOf(domain, client);
  const std::set<QpId> qps = domain.qps.RegisteredBy(client);
  const std::function<void()> one_done = AfterCalls(qps.size() + 1, std::move(done));
  for (QpId qp : qps) {
    qp_lifecycle_.UnregisterClient(domain, qp, client);
    qp_lifecycle_.AfterQpStops({domain.id(), qp}, one_done);
  }
  one_done();
}

void Teardown::EndDomain(Domain& domain, const std::string& reason, std::function<void()> done) {
  const DomainKey key = domain.key();
  const Error ended{ESTALE, StrCat(Describe(key), " ended on ", env_.node_name(), ": ", reason)};
  const bool srqs_remain = domain.clients.size() != 0;
  while (domain.clients.size() != 0) {
    RemoveClient(domain, domain.clients.all().begin()->first, ended);
  }
  acceptor_.ReportAllLost(domain, ECONNRESET);
  subscriber_.UnsubscribeAll(domain);
  LogTotals(domain, ended.message);

  auto callbacks = qp_lifecycle_.TakeCallbacks(domain.id());
  if (done) callbacks.push_back(std::move(done));
  domain.RunJob(job::CloseDomain{srqs_remain}, [callbacks = std::move(callbacks)](const Status&) {
    for (const auto& callback : callbacks) callback();
  });
  domains_.Remove(domain.id());
  publisher_.AnnounceDomain(key);
}

void Teardown::RemoveClient(Domain& domain, ClientId client, const Status& stream_outcome) {
  resolver_.ForgetClient(domain, client);
  connector_.ForgetClient(domain, client);
  domain.clients.Remove(client, stream_outcome);
}

void Teardown::LogTotals(const Domain& domain, const std::string& headline) {
  const ConnectionTable::Totals& connections = domain.connections.totals();
  env_.Log(Severity::kInfo, nullptr,
           StrCat(headline, "; age ", Describe(env_.now() - domain.created()), ", clients ",
                  domain.clients.total(), ", queues ", domain.queues.total(), ", receive QPs ",
                  domain.qps.total(), ", connections ", connections.established, ", repairs ",
                  connections.repairs, ", failed connects ", connections.failures));
}

}  // namespace xrcm::daemon
