#include "daemon/services/health.h"

#include <sys/resource.h>

#include <cerrno>
#include <map>

#include "daemon/core/describe.h"
#include "daemon/system/systemd.h"
#include "verbs_core/path.h"

namespace xrcm::daemon {
namespace {

// The daemon pins memory only for the QPs and buffers of `xrcctl peer ping`: receive QPs have no
// user memory. This limit is Linux's default since 5.16, and enough for all the pings that the
// daemon serves at once.
constexpr rlim_t kLeastMemlock = 8 << 20;

void AddCheck(v1::CheckNodeReply& reply, const char* name, bool ok, const std::string& detail) {
  v1::Check& check = *reply.add_checks();
  check.set_name(name);
  check.set_ok(ok);
  check.set_detail(detail);
}

void CheckRail(v1::CheckNodeReply& reply, const v1::DeviceInfo& device) {
  const v1::Port& port = device.port();
  const int code = device.error().code();
  const std::string rail = StrCat("rail ", port.rail(), ": ");
  if (code == ENETDOWN || code == EADDRNOTAVAIL) {
    AddCheck(reply, "xrc", true, StrCat(rail, "the device has XRC"));
    return AddCheck(reply, "port", false, device.error().message());
  }
  if (code != 0) return AddCheck(reply, "xrc", false, device.error().message());
  AddCheck(reply, "xrc", true,
           StrCat(rail, port.device(), " has XRC",
                  device.can_adopt() ? "" : ", but loses its QPs when the daemon restarts"));
  AddCheck(
      reply, "port", true,
      StrCat(rail, Describe(port), " is active, MTU ",
             verbs::MtuBytes(static_cast<ibv_mtu>(port.address().mtu())),
             device.rate_mbps() == 0 ? "" : StrCat(", ", device.rate_mbps() / 1000.0, " Gb/s")));
}

// It never fails. The counters cover the time since the driver was loaded, so they cannot say that
// anything is wrong now, and a health script would drain the node for one old error.
void ReportPortErrors(v1::CheckNodeReply& reply, const v1::DeviceInfo& device) {
  if (device.error_counters().empty()) return;
  std::string counted;
  for (const auto& [name, count] : std::map<std::string, uint64_t>(device.error_counters().begin(),
                                                                   device.error_counters().end())) {
    if (count != 0) counted += StrCat(counted.empty() ? "" : ", ", name, " ", count);
  }
  AddCheck(reply, "port errors", true,
           StrCat("rail ", device.port().rail(), ": ", counted.empty() ? "none" : counted));
}

void CheckMemlock(v1::CheckNodeReply& reply) {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if (limit.rlim_cur == RLIM_INFINITY) return AddCheck(reply, "memlock", true, "unlimited");
  const bool enough = limit.rlim_cur >= kLeastMemlock;
  AddCheck(reply, "memlock", enough,
           StrCat("the daemon may lock ", limit.rlim_cur / 1024, " KiB",
                  enough ? "" : "; set LimitMEMLOCK=infinity in its unit"));
}

// A daemon without a store was started that way on purpose. One whose store drops descriptors would
// end its jobs at the next upgrade, when the operator expects it not to.
void CheckStore(v1::CheckNodeReply& reply) {
  if (StoreCapacity() == 0) {
    return AddCheck(reply, "store", true, "there is none, so a restart loses every domain");
  }
  const std::string fault = StoreFault();
  AddCheck(reply, "store", fault.empty(),
           fault.empty() ? "the descriptor store has dropped nothing" : fault);
}

}  // namespace

v1::CheckNodeReply CheckHealth(const std::string& node, const v1::ListDevicesReply& devices,
                               const std::optional<Certificate>& certificate) {
  v1::CheckNodeReply reply;
  for (const v1::DeviceInfo& device : devices.devices()) {
    CheckRail(reply, device);
    ReportPortErrors(reply, device);
  }
  CheckMemlock(reply);
  CheckStore(reply);
  if (!certificate) {
    AddCheck(reply, "certificate", true, "none is needed: there are no peers, or no TLS");
  } else if (const Status valid = CheckCertificate(*certificate, node); !valid.ok()) {
    AddCheck(reply, "certificate", false, valid.error().message);
  } else {
    const auto left = certificate->expiry - std::chrono::system_clock::now();
    AddCheck(reply, "certificate", true,
             StrCat("names ", node, ", and is valid for ",
                    std::chrono::floor<std::chrono::days>(left).count(), " more days",
                    certificate->expiring_authority.empty()
                        ? ""
                        : ", until the authority " + certificate->expiring_authority + " expires"));
  }
  return reply;
}

v1::CheckNodeReply WithListenerCheck(v1::CheckNodeReply reply, const Result<std::string>& trial) {
  AddCheck(reply, "listener", trial.ok(), trial.ok() ? *trial : trial.error().message);
  return reply;
}

}  // namespace xrcm::daemon
