#include "provider/api/provider.h"

#include <atomic>
#include <string>

#include "provider/api/fabric.h"
#include "provider/api/info.h"

namespace xrcm::ofi {
namespace {

Settings current_settings;
RailDriver rail_driver;

void ReadSettings() {
  const auto read_size = [](const char* name, size_t* value, const char* help) {
    fi_param_define(&provider, name, FI_PARAM_SIZE_T, "%s (default: %zu)", help, *value);
    fi_param_get(&provider, name, value);
  };
  read_size("rx_buffers", &current_settings.receive_buffers,
            "Receive buffers of 16 KiB that an endpoint shares among all its peers, 16 to 16384");
  read_size("mr_cache_count", &current_settings.cached_registrations,
            "Registrations of large buffers that an endpoint keeps; 0 turns the cache off");
  read_size("mr_cache_bytes", &current_settings.cached_bytes,
            "Bytes that the registrations which an endpoint keeps may pin");
  read_size("unexpected_bytes", &current_settings.unexpected_bytes,
            "Bytes of payload that an endpoint keeps for messages that it has not asked for yet");
  read_size("timeout_ms", &current_settings.timeout_ms,
            "How long to try to reach a peer, 1 to 600000");

  const auto read_flag = [](const char* name, bool* value, const char* help) {
    int number = *value ? 1 : 0;
    fi_param_define(&provider, name, FI_PARAM_BOOL, "%s (default: %s)", help,
                    *value ? "yes" : "no");
    fi_param_get(&provider, name, &number);
    *value = number != 0;
  };
  read_flag("yield", &current_settings.yield,
            "Yield the CPU after each empty poll, for more ranks than cores");
  read_flag("shm", &current_settings.shared_memory,
            "Reach the endpoints of this node through shared memory, not through the adapter");
}

Failure CheckRange(const char* variable, size_t value, size_t least, size_t most) {
  if (least <= value && value <= most) return {};
  return {FI_EINVAL, std::string(variable) + " is " + std::to_string(value) + "; set it to " +
                         std::to_string(least) + " to " + std::to_string(most)};
}

Failure CheckSettings() {
  Failure failure = CheckRange("FI_XRCM_RX_BUFFERS", current_settings.receive_buffers, 16, 16384);
  if (!failure) failure = CheckRange("FI_XRCM_TIMEOUT_MS", current_settings.timeout_ms, 1, 600000);
  return failure;
}

RailOptions RailOptionsFromSettings() {
  return {current_settings.receive_buffers, std::chrono::milliseconds(current_settings.timeout_ms)};
}

}  // namespace

fi_provider* InitProvider(RailDriver driver) {
  rail_driver = driver;
  provider.version = FI_VERSION(0, 2);
  // libfabric hides a provider from callers that ask for a later version than this. Its binary
  // interface only grows, so this is the newest release tested, not that of the headers.
  provider.fi_version = FI_VERSION(2, 6);
  provider.getinfo = GetInfo;
  provider.fabric = Fabric::Open;
  provider.cleanup = [] {};
  ReadSettings();
  return &provider;
}

const Settings& settings() { return current_settings; }

// MPIs call fi_getinfo several times in a row. So a success is remembered, and for a short while so
// is a daemon's silence, which takes long to find out.
Failure ProbeRail(Address& own) {
  using Clock = std::chrono::steady_clock;
  static constinit std::atomic<const Address*> remembered = nullptr;
  static constinit std::atomic<Clock::time_point> silent_until = Clock::time_point();
  if (const Address* const known = remembered) {
    own = *known;
    return {};
  }
  if (Clock::now() < silent_until.load()) return {FI_ETIMEDOUT, "xrcmd did not answer just now"};
  Failure failure = CheckSettings();
  if (!failure) failure = rail_driver.probe(RailOptionsFromSettings(), own);
  if (failure.code == FI_ETIMEDOUT) silent_until = Clock::now() + std::chrono::seconds(5);
  if (failure) return failure;
  auto copy = std::make_unique<Address>(own);
  if (const Address* none = nullptr; remembered.compare_exchange_strong(none, copy.get())) {
    std::ignore = copy.release();
  }
  return {};
}

Failure OpenRails(uint32_t service, Rails& rails) {
  if (Failure failure = CheckSettings()) return failure;
  RailOptions options = RailOptionsFromSettings();
  options.service = service;
  if (Failure failure = rail_driver.open(options, rails)) return failure;
  if (!current_settings.shared_memory || rail_driver.open_local == nullptr) return {};
  return rail_driver.open_local(options, rails);
}

}  // namespace xrcm::ofi
