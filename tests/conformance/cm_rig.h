// librdmacm with defaults, so that a test states only what it is about. A step that must work
// throws if it does not. One thread at a time.

#ifndef TESTS_CONFORMANCE_CM_RIG_H_
#define TESTS_CONFORMANCE_CM_RIG_H_

#include <rdma/rdma_cma.h>

#include <cstdint>
#include <string>
#include <vector>

#include "tests/conformance/rig.h"

namespace conformance {

// The errno of a call that gives 0 or -1.
inline int Errno(int result) { return result == 0 ? 0 : errno; }

// An IPv4 address and a port.
struct Socket {
  Socket(const char* ip, uint16_t port);
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&address); }

  sockaddr_in address;
};

// The address of the device under test, from $CONFORMANCE_ADDRESS.
const char* OwnIp();

inline uint16_t PortOf(rdma_cm_id* id) { return ntohs(rdma_get_src_port(id)); }

// Acknowledged already, so it has a copy of the private data.
struct CmEvent : rdma_cm_event {
  std::string data;
};

// Depths of 1, and `data`, which must outlive the call that takes the result.
rdma_conn_param Offer(const std::string& data = {}, uint32_t qpn = 0);

// An event channel and its ids. It destroys whatever is left.
class Side {
 public:
  Side();
  Side(const Side&) = delete;
  ~Side();

  rdma_cm_id* NewId(rdma_port_space space = RDMA_PS_TCP);
  rdma_cm_id* Listen(const char* ip, rdma_port_space space = RDMA_PS_TCP, int backlog = 0);
  // An id whose route is resolved.
  rdma_cm_id* Reach(const char* ip, uint16_t port, rdma_port_space space = RDMA_PS_TCP);
  // With its QP, if it has one.
  void Destroy(rdma_cm_id* id);

  // The next event, which must be of that type.
  CmEvent Expect(rdma_cm_event_type type);
  // Whether no event comes for a while.
  bool Quiet() const { return !Readable(channel->fd, std::chrono::milliseconds(100)); }

  rdma_event_channel* const channel;

 private:
  std::vector<rdma_cm_id*> ids_;
};

// Gives the id an RC QP, on librdmacm's own PD and CQs.
rdma_cm_id* WithQp(rdma_cm_id* id);

// Both ends of an established connection, with QPs.
struct Connection {
  Connection(Side& client, Side& server, const char* ip, rdma_conn_param request = Offer(),
             rdma_conn_param reply = Offer());

  rdma_cm_id* caller;
  rdma_cm_id* callee;
};

}  // namespace conformance

#endif  // TESTS_CONFORMANCE_CM_RIG_H_
