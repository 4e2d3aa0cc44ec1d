// Serves one generated page at /metrics. prometheus-cpp's own Exposer is not used: it adds series
// outside our prefix and loses the reason when it cannot bind. Owned by Metrics.
#ifndef DAEMON_METRICS_HTTP_SERVER_H_
#define DAEMON_METRICS_HTTP_SERVER_H_

#include <functional>
#include <memory>
#include <string>

#include "daemon/config/address.h"
#include "xrcm/result.h"

struct MHD_Daemon;

namespace xrcm::daemon {

class HttpServer {
 public:
  // `page` runs on the server's thread until the server is destroyed.
  static Result<std::unique_ptr<HttpServer>> Start(const Address& address,
                                                   std::function<std::string()> page);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();

  const Address& address() const { return address_; }

 private:
  HttpServer(Address address, std::function<std::string()> page)
      : address_(std::move(address)), page_(std::move(page)) {}

  Address address_;
  std::function<std::string()> page_;
  MHD_Daemon* daemon_ = nullptr;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_METRICS_HTTP_SERVER_H_
