// One end of a fabric probe, as a daemon would run it, with two FIFOs for a control network.
//
//   probe_end port|initiator|responder [in=FIFO] [out=FIFO] [device=NAME] [port=N] [subnet=CIDR]
//             [pkey=N] [tclass=N] [routes=0] [transport=rc] [peer_ip=CIDR]
//
// It prints what it finds as "name=value" words, or "error=ERRNO message". `peer_ip` replaces the
// GID and address that the peer states, to aim at a port that does not exist.
#include <fcntl.h>

#include <chrono>
#include <cstring>
#include <iostream>
#include <map>
#include <string>

#include "base/fd.h"
#include "base/try.h"
#include "verbs_core/port.h"
#include "verbs_core/probe.h"
#include "verbs_core/route.h"

namespace xrcm::verbs {
namespace {

using Options = std::map<std::string, std::string>;

struct Hello {
  PortAddress address;
  ProbeOffer offer;
};

uint16_t Number(const std::string& text) { return text.empty() ? 0 : std::stoi(text, nullptr, 0); }

// Sends `mine` and returns the other end's.
template <typename T>
Result<T> Swap(const Fd& in, const Fd& out, const T& mine) {
  T theirs;
  if (write(out.get(), &mine, sizeof(T)) != sizeof(T) ||
      read(in.get(), &theirs, sizeof(T)) != sizeof(T)) {
    return Error{EPIPE, "the other end has gone"};
  }
  return theirs;
}

Status Run(const std::string& role, Options options) {
  const bool initiator = role == "initiator";
  Fd in, out;
  // Each open waits for the other end's, so the two go in opposite orders.
  if (initiator) out.Reset(open(options["out"].c_str(), O_WRONLY));
  if (role != "port") in.Reset(open(options["in"].c_str(), O_RDONLY));
  if (role == "responder") out.Reset(open(options["out"].c_str(), O_WRONLY));

  RailSpec rail{.device = options["device"],
                .port = static_cast<uint8_t>(Number(options["port"])),
                .gid_subnet = options["subnet"],
                .traffic_class = static_cast<uint8_t>(Number(options["tclass"])),
                .resolve_routes = options["routes"] != "0"};
  if (options.contains("pkey")) rail.pkey = Number(options["pkey"]);
  const Transport transport = options["transport"] == "rc" ? Transport::kRc : Transport::kXrc;
  XRCM_ASSIGN_OR_RETURN(const Port port, ChoosePort(rail, transport));
  std::cout << "port=" << port.name() << " link=" << ToString(port.address.link)
            << " gid_index=" << +port.gid_index << " gid=" << ToString(port.address.gid) << "\n";
  if (role == "port") return {};

  XRCM_ASSIGN_OR_RETURN(const std::unique_ptr<Probe> probe, Probe::Create(port));
  XRCM_ASSIGN_OR_RETURN(Hello peer, Swap(in, out, Hello{port.address, probe->offer()}));
  if (options.contains("peer_ip")) {
    peer.address.ip = peer.address.gid = ParseSubnet(options["peer_ip"])->base;
  }
  XRCM_ASSIGN_OR_RETURN(const Path path, ResolvePath(rail, port, peer.address));
  std::cout << "routed=" << path.routed << " global=" << +path.ah_attr.is_global
            << " mtu=" << MtuBytes(path.mtu) << " reads=" << +path.max_rd_atomic << "\n";

  if (!initiator) XRCM_RETURN_IF_ERROR(probe->Serve(path, peer.address, peer.offer));
  XRCM_RETURN_IF_ERROR(Swap(in, out, 'r'));
  if (initiator) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
    XRCM_RETURN_IF_ERROR(probe->Run(path, peer.address, peer.offer, deadline));
  }
  XRCM_RETURN_IF_ERROR(Swap(in, out, 'd'));
  std::cout << "probe=ok\n";
  return {};
}

}  // namespace
}  // namespace xrcm::verbs

int main(int argc, char** argv) {
  if (argc < 2) return 2;
  xrcm::verbs::Options options;
  for (int i = 2; i < argc; ++i) {
    const std::string word = argv[i];
    options[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  }
  const xrcm::Status status = xrcm::verbs::Run(argv[1], options);
  if (status.ok()) return 0;
  std::cout << "error=" << strerrorname_np(status.code()) << " " << status.error().message << "\n";
  return 1;
}
