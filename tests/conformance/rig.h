// Plain verbs with defaults, so that a test states only what it is about. It shares no code with
// the product or with softhca. A step that must work throws if it does not. One thread at a time.

#ifndef TESTS_CONFORMANCE_RIG_H_
#define TESTS_CONFORMANCE_RIG_H_

#include <fcntl.h>
#include <infiniband/verbs.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace conformance {

// Only a failing test waits this long.
inline constexpr std::chrono::milliseconds kDeadline = std::chrono::seconds(60);

inline constexpr int kAllAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                                  IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;

// RC's masks. The kernel drops the bits that an XRC QP has no use for.
inline constexpr int kToInit = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
inline constexpr int kToRtr = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                              IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
inline constexpr int kToRts = IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_SQ_PSN | IBV_QP_RETRY_CNT |
                              IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;

void Require(bool ok, const std::string& what);

template <typename T>
T* Require(T* object, const std::string& what) {
  Require(object != nullptr, what);
  return object;
}

// The errno of a verb that gives a pointer, or 0 if it worked.
inline int ErrorOf(const void* object) { return object != nullptr ? 0 : errno; }

bool Readable(int fd, std::chrono::milliseconds wait = {});
void WaitUntil(const std::function<bool()>& condition, const std::string& what);

// The next completion, and whether there is none just now.
ibv_wc Next(ibv_cq* cq);
bool Empty(ibv_cq* cq);

// Acknowledged already. It passes over IBV_EVENT_COMM_EST unless told otherwise.
ibv_async_event NextEvent(ibv_context* context, bool with_established = false);
// The types of the events that can be read just now, likewise.
std::vector<ibv_event_type> PendingEvents(ibv_context* context);

// Every attribute that a connection needs. The timers outlast any load.
ibv_qp_attr Attributes(const ibv_ah_attr& path, uint32_t peer_qpn);
// A requester with these gives up on silence within milliseconds.
void Impatient(ibv_qp_attr& attr);

ibv_qp_attr Query(ibv_qp* qp);
inline ibv_qp_state StateOf(ibv_qp* qp) { return Query(qp).qp_state; }
// One transition; gives 0 or an errno.
int Move(ibv_qp* qp, ibv_qp_state state, ibv_qp_attr attr = {}, int mask = IBV_QP_STATE);
// From RESET, step by step.
void Raise(ibv_qp* qp, ibv_qp_state state, const ibv_qp_attr& attr);

uint32_t NumberOf(ibv_srq* srq);

// What a sender must know of its target. It can be passed between processes.
struct Remote {
  uint32_t srqn;
  uint32_t rkey;
  uint64_t address;
};

// Takes 8 bytes from the start of the sender's buffer to the start of the target's by default.
struct Work {
  ibv_wr_opcode opcode = IBV_WR_SEND;
  uint64_t id = 0;
  uint32_t length = 8;
  uint32_t from = 0;
  uint32_t to = 0;
  unsigned flags = IBV_SEND_SIGNALED;
  uint32_t immediate = 0;
  uint64_t compare_add = 0;
  uint64_t swap = 0;
  std::vector<ibv_sge> sges = {};  // In place of `length` and `from`.
};

// An open device with a PD, a CQ and a registered buffer. Closing it destroys whatever is left.
class End {
 public:
  static constexpr uint32_t kBufferBytes = 1 << 20;

  // By default the device in $CONFORMANCE_DEVICE, or else the first.
  explicit End(const char* device = nullptr);
  End(const End&) = delete;
  ~End() { Close(); }
  void Close();

  bool HasXrc() const;
  ibv_device_attr Limits() const;
  ibv_port_attr Port() const;
  // By LID on InfiniBand, and by the first RoCE v2 GID that holds an IPv4 address otherwise.
  ibv_ah_attr Address() const;

  ibv_cq* NewCq(int entries, ibv_comp_channel* channel = nullptr) const;
  // Null with errno on failure.
  ibv_xrcd* OpenDomain(int fd = -1, int oflags = O_CREAT) const;
  ibv_qp* OpenQp(ibv_xrcd* domain, uint32_t qpn) const;
  // An XRC SRQ with a domain, else a plain one.
  ibv_srq* NewSrq(ibv_xrcd* domain, ibv_cq* completions = nullptr, uint32_t depth = 64) const;
  ibv_qp_init_attr_ex QpRequest(ibv_qp_type type, ibv_srq* srq = nullptr) const;
  ibv_qp* NewQp(ibv_qp_init_attr_ex request) const;
  ibv_qp* NewReceiveQp(ibv_xrcd* domain) const;

  ibv_sge Sge(uint32_t offset, uint32_t length) const;
  Remote AsRemote(ibv_srq* srq) const;
  uint64_t& Word(uint32_t offset = 0);
  void PostReceive(ibv_srq* srq, uint64_t id = 0, uint32_t offset = 0, uint32_t length = 64) const;
  // Gives 0 or an errno.
  int Post(ibv_qp* qp, const Remote& remote, Work work = {}) const;

  std::vector<uint8_t> buffer = std::vector<uint8_t>(kBufferBytes);
  ibv_context* context = nullptr;
  ibv_pd* pd;
  ibv_cq* cq;
  ibv_mr* mr;
};

using Adjust = std::function<void(ibv_qp_attr&)>;

// One direction of RC or XRC, into an SRQ. The receiver stays in RTR.
struct Link {
  // In RESET. The SRQ completes on `completions`, by default the CQ of `to`.
  Link(End& from, End& to, ibv_qp_type type, ibv_cq* completions = nullptr);

  Link& Connect(const Adjust& at_sender = {}, const Adjust& at_receiver = {});
  void Post(const Work& work = {}) const;
  // Posts, and gives the status of the next completion.
  ibv_wc_status Run(const Work& work = {}) const;

  End& from;
  End& to;
  ibv_xrcd* domain;
  ibv_srq* srq;
  ibv_qp* sender;
  ibv_qp* receiver;
  Remote remote;
};

}  // namespace conformance

#endif  // TESTS_CONFORMANCE_RIG_H_
