#include "daemon/metrics/http_server.h"

#include <civetweb.h>

#include <cerrno>
#include <string_view>

namespace xrcm::daemon {
namespace {

// civetweb explains a failed start only through its log, on the thread that starts it.
thread_local std::string first_complaint;

int RememberComplaint(const mg_connection* /*connection*/, const char* message) {
  if (first_complaint.empty()) first_complaint = message;
  return 1;
}

int ServePage(mg_connection* connection, void* page) {
  const std::string_view method = mg_get_request_info(connection)->request_method;
  if (method != "GET" && method != "HEAD") {
    mg_send_http_error(connection, 405, "%s", "only GET and HEAD are allowed");
    return 405;
  }
  const std::string body = (*static_cast<std::function<std::string()>*>(page))();
  mg_send_http_ok(connection, "text/plain; version=0.0.4; charset=utf-8",
                  static_cast<int64_t>(body.size()));
  if (method == "GET") mg_write(connection, body.data(), body.size());
  return 200;
}

}  // namespace

Result<std::unique_ptr<HttpServer>> HttpServer::Start(const Address& address,
                                                      std::function<std::string()> page) {
  std::unique_ptr<HttpServer> server(new HttpServer(address, std::move(page)));
  // A leading '+' makes the IPv6 wildcard take IPv4 too, as it does for the peer port.
  const std::string port =
      address.host == "::" ? "+" + std::to_string(address.port) : address.ToString();
  // The timeout keeps a caller who sends nothing from holding a thread.
  const char* options[] = {"listening_ports",    port.c_str(), "num_threads", "2",
                           "request_timeout_ms", "2000",       nullptr};
  const mg_callbacks callbacks = {.log_message = RememberComplaint};
  first_complaint.clear();
  server->context_ = mg_start(&callbacks, nullptr, options);
  if (server->context_ == nullptr) {
    return Error{EADDRNOTAVAIL, "metrics.listen " + address.ToString() + ": " + first_complaint};
  }
  mg_set_request_handler(server->context_, "/metrics$", ServePage, &server->page_);
  return server;
}

HttpServer::~HttpServer() {
  if (context_ != nullptr) mg_stop(context_);
}

}  // namespace xrcm::daemon
