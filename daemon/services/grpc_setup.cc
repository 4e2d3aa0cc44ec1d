// The settings that gRPC and Protobuf take for the whole process.
#include <google/protobuf/stubs/logging.h>
#include <grpc/support/log.h>
#include <grpcpp/health_check_service_interface.h>

#include <cstdlib>

#include "absl/synchronization/mutex.h"
#include "daemon/services/servers.h"
#include "daemon/system/log.h"

namespace xrcm::daemon {

void SetUpGrpc() {
  // getaddrinfo follows nsswitch.conf, as every other program on the cluster does.
  setenv("GRPC_DNS_RESOLVER", "native", /*overwrite=*/0);
  // Debian's Abseil has deadlock detection on. It makes every lock six times slower, and can abort.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  grpc::EnableDefaultHealthCheckService(true);
  // Anyone who can connect can cause these two kinds of line, so they are rate-limited. gRPC's
  // lines say why a TLS handshake failed.
  gpr_set_log_function([](gpr_log_func_args* line) {
    Log(Severity::kWarning, "grpc", std::string("grpc: ") + line->message);
  });
  google::protobuf::SetLogHandler(
      [](google::protobuf::LogLevel, const char*, int, const std::string& message) {
        Log(Severity::kWarning, "protobuf", "protobuf: " + message);
      });
}

}  // namespace xrcm::daemon
