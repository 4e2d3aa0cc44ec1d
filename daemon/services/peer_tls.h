// Mutual TLS between daemons. Any thread.
#ifndef DAEMON_SERVICES_PEER_TLS_H_
#define DAEMON_SERVICES_PEER_TLS_H_

#include <grpcpp/security/auth_context.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/security/server_credentials.h>

#include <mutex>
#include <string>

#include "daemon/services/certificate.h"

namespace xrcm::daemon {

// A server's credentials that can be replaced while it runs. gRPC's own reloading credentials watch
// files, and would take up a half-written or wrong certificate unchecked.
class ReloadableCredentials final : public grpc::ServerCredentials {
 public:
  explicit ReloadableCredentials(Certificate certificate) : certificate_(std::move(certificate)) {}

  // For the handshakes from now on.
  void Replace(const Certificate& certificate);

 private:
  void SetAuthMetadataProcessor(const std::shared_ptr<grpc::AuthMetadataProcessor>&) override {}
  int AddPortToServer(const std::string& address, grpc_server* server) override;
  static grpc_ssl_certificate_config_reload_status Fetch(
      void* self, grpc_ssl_server_certificate_config** config);

  std::mutex mutex_;
  Certificate certificate_;
  bool fetched_ = false;
};

// Credentials for dialling, which verify the other end's chain but not its name. gRPC would demand
// one exact spelling, and would accept wildcards and common names. The caller checks
// DnsNamesOfPeer.
std::shared_ptr<grpc::ChannelCredentials> DiallingCredentials(const Certificate& certificate);

// The DNS names in the other end's certificate.
std::vector<std::string> DnsNamesOfPeer(const grpc::AuthContext* peer);

}  // namespace xrcm::daemon

#endif  // DAEMON_SERVICES_PEER_TLS_H_
