#include "daemon/services/peer_tls.h"

#include <grpc/grpc.h>
#include <grpc/grpc_security.h>

#include <utility>

namespace xrcm::daemon {

void ReloadableCredentials::Replace(const Certificate& certificate) {
  const std::lock_guard lock(mutex_);
  certificate_ = certificate;
  fetched_ = false;
}

int ReloadableCredentials::AddPortToServer(const std::string& address, grpc_server* server) {
  grpc_server_credentials* credentials = grpc_ssl_server_credentials_create_with_options(
      grpc_ssl_server_credentials_create_options_using_config_fetcher(
          GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY, Fetch, this));
  const int port = grpc_server_add_http2_port(server, address.c_str(), credentials);
  grpc_server_credentials_release(credentials);
  return port;
}

grpc_ssl_certificate_config_reload_status ReloadableCredentials::Fetch(
    void* self, grpc_ssl_server_certificate_config** config) {
  auto& credentials = *static_cast<ReloadableCredentials*>(self);
  const std::lock_guard lock(credentials.mutex_);
  if (std::exchange(credentials.fetched_, true))
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
  const Certificate& certificate = credentials.certificate_;
  const grpc_ssl_pem_key_cert_pair pair{certificate.key.c_str(), certificate.chain.c_str()};
  *config = grpc_ssl_server_certificate_config_create(certificate.authority.c_str(), &pair, 1);
  return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
}

std::shared_ptr<grpc::ChannelCredentials> DiallingCredentials(const Certificate& certificate) {
  namespace tls = grpc::experimental;
  tls::TlsChannelCredentialsOptions options;
  options.set_certificate_provider(std::make_shared<tls::StaticDataCertificateProvider>(
      certificate.authority,
      std::vector<tls::IdentityKeyCertPair>{{certificate.key, certificate.chain}}));
  options.watch_root_certs();
  options.watch_identity_key_cert_pairs();
  options.set_verify_server_certs(true);
  options.set_certificate_verifier(std::make_shared<tls::NoOpCertificateVerifier>());
  options.set_check_call_host(false);
  return tls::TlsCredentials(options);
}

std::vector<std::string> DnsNamesOfPeer(const grpc::AuthContext* peer) {
  std::vector<std::string> names;
  if (peer == nullptr) return names;
  for (const grpc::string_ref& name : peer->FindPropertyValues(GRPC_PEER_DNS_PROPERTY_NAME)) {
    names.emplace_back(name.data(), name.size());
  }
  return names;
}

}  // namespace xrcm::daemon
