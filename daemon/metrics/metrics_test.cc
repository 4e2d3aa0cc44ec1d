#include "daemon/metrics/metrics.h"

#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <sstream>

namespace xrcm::daemon {
namespace {

using namespace std::chrono_literals;
using enum Metrics::Operation;

// The value of a series, or -1 if it is absent.
double Value(const std::string& page, const std::string& series) {
  const size_t at = page.find("\n" + series + " ");
  return at == page.npos ? -1 : std::stod(page.substr(at + series.size() + 2));
}

sockaddr_in Loopback(uint16_t port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

// Keeps a port from other tests, while a server that also sets SO_REUSEADDR can listen on it.
class ReservedPort {
 public:
  ReservedPort() : fd_(socket(AF_INET, SOCK_STREAM, 0)) {
    const int on = 1;
    setsockopt(fd_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    socklen_t size = sizeof(bound_);
    EXPECT_EQ(bind(fd_, reinterpret_cast<sockaddr*>(&bound_), size), 0);
    getsockname(fd_, reinterpret_cast<sockaddr*>(&bound_), &size);
  }
  ~ReservedPort() { close(fd_); }

  Address address() const { return {"127.0.0.1", ntohs(bound_.sin_port)}; }

  // The whole response, or "" if nothing listens.
  std::string Ask(const std::string& method_and_path) const {
    const int fd = socket(AF_INET, SOCK_STREAM, 0);
    const std::string request = method_and_path + " HTTP/1.0\r\n\r\n";
    std::string response;
    if (connect(fd, reinterpret_cast<const sockaddr*>(&bound_), sizeof(bound_)) == 0 &&
        write(fd, request.data(), request.size()) > 0) {
      char buffer[4096];
      for (ssize_t got; (got = read(fd, buffer, sizeof(buffer))) > 0;) response.append(buffer, got);
    }
    close(fd);
    return response;
  }

 private:
  int fd_;
  sockaddr_in bound_ = Loopback(0);
};

TEST(MetricsTest, ShowsTheLastSnapshotOnly) {
  Metrics metrics;
  metrics.Update({.rails = {{"old", true, 1, 2}}});
  metrics.Update({.rails = {{"a", true, 64, 131072}, {"b", false, 3, 9}},
                  .clients = 16,
                  .peers_up = 3,
                  .peers_down = 1});
  const std::string page = metrics.Render();
  EXPECT_EQ(Value(page, R"(xrcm_receive_qps{rail="a"})"), 64);
  EXPECT_EQ(Value(page, R"(xrcm_device_max_qps{rail="a"})"), 131072);
  EXPECT_EQ(Value(page, R"(xrcm_rail_up{rail="b"})"), 0);
  EXPECT_EQ(Value(page, R"(xrcm_receive_qps{rail="old"})"), -1);
  EXPECT_EQ(Value(page, "xrcm_clients"), 16);
  EXPECT_EQ(Value(page, R"(xrcm_peers{state="down"})"), 1);
}

TEST(MetricsTest, CountsEvents) {
  Metrics metrics;
  metrics.ObserveConnect(2ms);
  metrics.ObserveConnect(3s);
  metrics.CountFailure(kAttach, EDQUOT);
  metrics.CountRepair();
  metrics.CountRestarts(4);
  metrics.SetCertificateExpiry(std::chrono::system_clock::time_point(1900000001s));
  const std::string page = metrics.Render();
  EXPECT_EQ(Value(page, R"(xrcm_connect_duration_seconds_bucket{le="1"})"), 1);
  EXPECT_DOUBLE_EQ(Value(page, "xrcm_connect_duration_seconds_sum"), 3.002);
  EXPECT_EQ(Value(page, R"(xrcm_failures_total{operation="attach",reason="quota"})"), 1);
  EXPECT_EQ(Value(page, R"(xrcm_failures_total{operation="connect",reason="timeout"})"), 0);
  EXPECT_EQ(Value(page, "xrcm_repairs_total"), 1);
  EXPECT_EQ(Value(page, "xrcm_restarts_total"), 4);
  EXPECT_EQ(Value(page, "xrcm_certificate_expiry_timestamp_seconds"), 1900000001);
}

TEST(MetricsTest, FoldsEveryErrnoIntoAFewSeries) {
  Metrics metrics;
  const auto before = std::ranges::count(metrics.Render(), '\n');
  for (int error = -5; error < 5000; ++error) metrics.CountFailure(kConnect, error);
  EXPECT_EQ(std::ranges::count(metrics.Render(), '\n'), before + 1);  // The reason "other".
}

TEST(MetricsTest, ServesOnlyItsPageAndOnlyItsPrefix) {
  const ReservedPort port;
  Metrics metrics;
  ASSERT_TRUE(metrics.Listen(port.address()).ok());
  const std::string response = port.Ask("GET /metrics");
  ASSERT_EQ(Value(response, "xrcm_domains"), 0) << response;
  std::istringstream body(response.substr(response.find("\r\n\r\n") + 4));
  for (std::string line; std::getline(body, line);) {
    EXPECT_TRUE(line.starts_with("xrcm_") || line.starts_with("# ")) << line;
  }
  EXPECT_NE(port.Ask("GET /").find(" 404 "), std::string::npos);
  EXPECT_NE(port.Ask("POST /metrics").find(" 405 "), std::string::npos);
}

TEST(MetricsTest, KeepsTheOldAddressWhenTheNewOneIsTaken) {
  const ReservedPort first, taken, second;
  Metrics metrics, other;
  ASSERT_TRUE(metrics.Listen(first.address()).ok());
  ASSERT_TRUE(other.Listen(taken.address()).ok());

  const Status moved = metrics.Listen(taken.address());
  ASSERT_FALSE(moved.ok());
  EXPECT_NE(moved.error().message.find("in use"), std::string::npos) << moved.error().message;
  EXPECT_NE(first.Ask("GET /metrics"), "");

  ASSERT_TRUE(metrics.Listen(second.address()).ok());
  EXPECT_EQ(first.Ask("GET /metrics"), "");
  EXPECT_NE(second.Ask("GET /metrics"), "");
}

}  // namespace
}  // namespace xrcm::daemon
