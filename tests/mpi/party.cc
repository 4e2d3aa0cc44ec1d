#include "tests/mpi/party.h"

#include <chrono>
#include <cstring>
#include <stdexcept>
#include <thread>

namespace ofi_test {

Info Hints(uint64_t caps) {
  Info hints(fi_allocinfo(), fi_freeinfo);
  hints->caps = caps;
  hints->ep_attr->type = FI_EP_RDM;
  hints->fabric_attr->prov_name = strdup("xrcm");
  return hints;
}

Info GetInfo(const Info& hints, uint32_t version) {
  return GetInfo(hints, nullptr, nullptr, 0, version);
}

Info GetInfo(const Info& hints, const char* node, const char* service, uint64_t flags,
             uint32_t version) {
  fi_info* info = nullptr;
  const int result = fi_getinfo(version, node, service, flags, hints.get(), &info);
  if (result != -FI_ENODATA) Check(result, "fi_getinfo");
  return {info, fi_freeinfo};
}

void Check(ssize_t result, const char* call) {
  if (result >= 0) return;
  throw std::runtime_error(std::string(call) + ": " + fi_strerror(static_cast<int>(-result)));
}

void Await(const std::function<bool()>& condition, const char* what) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(100);
  for (int tries = 0; !condition(); ++tries) {
    if (std::chrono::steady_clock::now() > deadline) {
      throw std::runtime_error(std::string("waited too long for ") + what);
    }
    if (tries > 100) std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

std::string Pattern(size_t size, uint64_t seed) {
  std::string bytes(size + sizeof(seed), '\0');
  char* const data = bytes.data();
  for (size_t offset = 0; offset < size; offset += sizeof(seed)) {
    seed = seed * 6364136223846793005 + 1442695040888963407;
    std::memcpy(data + offset, &seed, sizeof(seed));
  }
  bytes.resize(size);
  return bytes;
}

Party::Party(const PartyOptions& options) : info(Hints(options.caps)) {
  info->domain_attr->threading = FI_THREAD_SAFE;
  info->tx_attr->op_flags = options.send_flags;
  info->domain_attr->data_progress = options.progress;
  options.adjust_hints(*info);
  info = GetInfo(info, nullptr, options.service, options.service != nullptr ? FI_SOURCE : 0);
  if (!info) throw std::runtime_error("fi_getinfo found no provider");
  fi_av_attr av_attr = {.type = options.av_type};
  // Far smaller than what the tests leave in it.
  fi_cq_attr cq_attr = {.size = 4, .format = options.format, .wait_obj = options.wait};
  fi_cntr_attr counter_attr = {.wait_obj = options.wait};
  Check(fi_fabric(info->fabric_attr, &fabric, nullptr), "fi_fabric");
  Check(fi_domain(fabric, info.get(), &domain, nullptr), "fi_domain");
  Check(fi_av_open(domain, &av_attr, &av, nullptr), "fi_av_open");
  Check(fi_cq_open(domain, &cq_attr, &cq, nullptr), "fi_cq_open");
  Check(fi_cntr_open(domain, &counter_attr, &sent, nullptr), "fi_cntr_open");
  Check(fi_cntr_open(domain, &counter_attr, &received, nullptr), "fi_cntr_open");
  Check(fi_endpoint(domain, info.get(), &ep, this), "fi_endpoint");
  if (!options.enable) return;
  Check(fi_ep_bind(ep, &av->fid, 0), "fi_ep_bind");
  Check(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV | options.bind_flags), "fi_ep_bind");
  Check(fi_ep_bind(ep, &sent->fid, FI_SEND), "fi_ep_bind");
  Check(fi_ep_bind(ep, &received->fid, FI_RECV), "fi_ep_bind");
  Check(fi_enable(ep), "fi_enable");
}

Party::~Party() {
  if (ep != nullptr) fi_close(&ep->fid);
  for (fid* object : {&received->fid, &sent->fid, &cq->fid, &av->fid, &domain->fid, &fabric->fid}) {
    if (fi_close(object) != 0) std::abort();
  }
}

std::string NameOf(fid_ep* ep) {
  std::string name(FI_NAME_MAX, '\0');
  size_t size = name.size();
  Check(fi_getname(&ep->fid, name.data(), &size), "fi_getname");
  name.resize(size);
  return name;
}

fi_addr_t Party::Insert(const std::string& name) const {
  fi_addr_t address = FI_ADDR_NOTAVAIL;
  if (fi_av_insert(av, name.data(), 1, &address, 0, nullptr) != 1) {
    throw std::runtime_error("fi_av_insert refused the address");
  }
  return address;
}

fi_addr_t Party::Insert(const char* node, const char* service) const {
  fi_addr_t address = FI_ADDR_NOTAVAIL;
  if (fi_av_insertsvc(av, node, service, &address, 0, nullptr) != 1) {
    throw std::runtime_error("fi_av_insertsvc refused the node or the service");
  }
  return address;
}

int Party::BindAndEnable(fid_ep* endpoint) const {
  Check(fi_ep_bind(endpoint, &av->fid, 0), "fi_ep_bind");
  Check(fi_ep_bind(endpoint, &cq->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
  return fi_enable(endpoint);
}

void Party::CloseEndpoint() {
  Check(fi_close(&ep->fid), "fi_close");
  ep = nullptr;
}

std::optional<Outcome> Party::Poll() const {
  Outcome outcome = {};
  fi_cq_err_entry* const entry = &outcome;
  ssize_t result = fi_cq_readfrom(cq, entry, 1, &outcome.source);
  if (result == -FI_EAVAIL) {
    char text[512];
    outcome.err_data = text;
    outcome.err_data_size = sizeof(text);
    result = fi_cq_readerr(cq, entry, 0);
    if (result == 1) outcome.message = fi_cq_strerror(cq, outcome.prov_errno, text, nullptr, 0);
  }
  if (result == -FI_EAGAIN) return std::nullopt;
  Check(result, "fi_cq_read");
  return outcome;
}

Outcome Party::Next() const {
  std::optional<Outcome> outcome;
  Await(
      [&] {
        meanwhile();
        return (outcome = Poll()).has_value();
      },
      "a completion");
  return *outcome;
}

}  // namespace ofi_test
