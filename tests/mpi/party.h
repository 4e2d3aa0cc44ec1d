// One libfabric endpoint with all that it needs, for tests. It uses nothing but libfabric's public
// interface, and throws std::runtime_error when a call fails or a wait is too long.

#ifndef TESTS_MPI_PARTY_H_
#define TESTS_MPI_PARTY_H_

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>

namespace ofi_test {

inline constexpr uint32_t kApiVersion = FI_VERSION(1, 17);

using Info = std::unique_ptr<fi_info, void (*)(fi_info*)>;

// Asks for the xrcm provider and FI_EP_RDM.
Info Hints(uint64_t caps = 0);
// Null if nothing matches.
Info GetInfo(const Info& hints, uint32_t version = kApiVersion);
Info GetInfo(const Info& hints, const char* node, const char* service, uint64_t flags = 0,
             uint32_t version = kApiVersion);

void Check(ssize_t result, const char* call);
void Await(const std::function<bool()>& condition, const char* what);

// What fi_getname gives.
std::string NameOf(fid_ep* ep);

// Bytes that differ with the seed and the position.
std::string Pattern(size_t size, uint64_t seed = 0);

struct PartyOptions {
  uint64_t caps = FI_MSG | FI_TAGGED | FI_DIRECTED_RECV | FI_MULTI_RECV | FI_SOURCE;
  fi_av_type av_type = FI_AV_TABLE;
  fi_cq_format format = FI_CQ_FORMAT_TAGGED;
  uint64_t bind_flags = 0;
  uint64_t send_flags = 0;
  bool enable = true;
  fi_wait_obj wait = FI_WAIT_UNSPEC;
  fi_progress progress = FI_PROGRESS_UNSPEC;
  const char* service = nullptr;  // The endpoint's own.
  std::function<void(fi_info&)> adjust_hints = [](fi_info&) {};
};

// A completion, or with `err` a failure.
struct Outcome : fi_cq_err_entry {
  fi_addr_t source = FI_ADDR_NOTAVAIL;
  std::string message;
};

class Party {
 public:
  explicit Party(const PartyOptions& options = {});
  Party(const Party&) = delete;
  Party& operator=(const Party&) = delete;
  ~Party();

  std::string Name() const { return NameOf(ep); }
  fi_addr_t Insert(const std::string& name) const;
  fi_addr_t Insert(const char* node, const char* service) const;
  // Binds the vector and the queue to an endpoint of this domain, and gives fi_enable's result.
  int BindAndEnable(fid_ep* endpoint) const;
  void CloseEndpoint();

  // These need FI_CQ_FORMAT_TAGGED.
  std::optional<Outcome> Poll() const;
  Outcome Next() const;

  // Makes progress, and takes nothing from the queue.
  void Progress() const { fi_cq_read(cq, nullptr, 0); }

  // What Next calls while it waits: the progress of the other parties in this process.
  std::function<void()> meanwhile = [] {};

  Info info;
  fid_fabric* fabric = nullptr;
  fid_domain* domain = nullptr;
  fid_av* av = nullptr;
  fid_cq* cq = nullptr;
  fid_cntr* sent = nullptr;
  fid_cntr* received = nullptr;
  fid_ep* ep = nullptr;
};

}  // namespace ofi_test

#endif  // TESTS_MPI_PARTY_H_
