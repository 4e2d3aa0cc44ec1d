#include "daemon/metrics/http_server.h"

#include <microhttpd.h>
#include <netdb.h>

#include <cerrno>
#include <cstring>
#include <string_view>

namespace xrcm::daemon {
namespace {

// Callers who send nothing can hold only so many descriptors, for so long.
constexpr unsigned kMaxConnections = 16;
constexpr unsigned kIdleSeconds = 2;

MHD_Result Respond(MHD_Connection* connection, unsigned status, std::string body) {
  MHD_Response* response =
      MHD_create_response_from_buffer(body.size(), body.data(), MHD_RESPMEM_MUST_COPY);
  if (response == nullptr) return MHD_NO;
  MHD_add_response_header(response, "Content-Type", "text/plain; version=0.0.4; charset=utf-8");
  const MHD_Result result = MHD_queue_response(connection, status, response);
  MHD_destroy_response(response);
  return result;
}

MHD_Result ServePage(void* page, MHD_Connection* connection, const char* path, const char* verb,
                     const char* /*version*/, const char* /*upload*/, size_t* /*upload_size*/,
                     void** /*request*/) {
  const std::string_view method = verb;
  if (std::string_view(path) != "/metrics") {
    return Respond(connection, MHD_HTTP_NOT_FOUND, "the only page is /metrics\n");
  }
  if (method != "GET" && method != "HEAD") {
    return Respond(connection, MHD_HTTP_METHOD_NOT_ALLOWED, "only GET and HEAD are allowed\n");
  }
  return Respond(connection, MHD_HTTP_OK, (*static_cast<std::function<std::string()>*>(page))());
}

}  // namespace

Result<std::unique_ptr<HttpServer>> HttpServer::Start(const Address& address,
                                                      std::function<std::string()> page) {
  const auto refusal = [&address](const char* reason) {
    return Error{EADDRNOTAVAIL, "metrics.listen " + address.ToString() + ": " + reason};
  };
  const bool ipv6 = address.host.find(':') != std::string::npos;
  const addrinfo hints = {.ai_family = ipv6 ? AF_INET6 : AF_INET, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const std::string port = std::to_string(address.port);
  if (const int code = getaddrinfo(address.host.c_str(), port.c_str(), &hints, &found)) {
    return refusal(gai_strerror(code));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);

  std::unique_ptr<HttpServer> server(new HttpServer(address, std::move(page)));
  // Dual stack makes the IPv6 wildcard take IPv4 too, as it does for the peer port.
  const unsigned flags =
      MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC | (ipv6 ? MHD_USE_DUAL_STACK : MHD_NO_FLAG);
  server->daemon_ = MHD_start_daemon(flags, address.port, nullptr, nullptr, ServePage,
                                     &server->page_, MHD_OPTION_SOCK_ADDR, found->ai_addr,
                                     MHD_OPTION_CONNECTION_LIMIT, kMaxConnections,
                                     MHD_OPTION_CONNECTION_TIMEOUT, kIdleSeconds, MHD_OPTION_END);
  if (server->daemon_ == nullptr) return refusal(std::strerror(errno));
  return server;
}

HttpServer::~HttpServer() {
  if (daemon_ != nullptr) MHD_stop_daemon(daemon_);
}

}  // namespace xrcm::daemon
