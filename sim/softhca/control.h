// Runs a softhca fabric and steers it from outside: counts and faults. This is all that xrcm-sim
// knows of softhca. Failures are thrown as std::runtime_error with a sentence for the user.

#ifndef SIM_SOFTHCA_CONTROL_H_
#define SIM_SOFTHCA_CONTROL_H_

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace softhca {

// With libsofthca.so in LD_PRELOAD, these two put a process on a node. Without the first, the
// process sees no device.
inline constexpr char kSocketVariable[] = "SOFTHCA_SOCKET";  // The broker's socket.
inline constexpr char kNodeVariable[] = "SOFTHCA_NODE";      // A NodeSpec::name.

inline constexpr int kMaxNodes = 512;
inline constexpr int kMaxRails = 8;
inline constexpr int kAllRails = -1;

enum class Link { kInfiniBand, kRoce };

// A node has one single-port device on each rail: softhca0, softhca1, ...
struct NodeSpec {
  std::string name;        // At most 63 bytes.
  bool has_device = true;  // False: the device list is empty.
  bool xrc = true;
  bool last_wqe = true;  // False: its XRC receive QPs never raise IBV_EVENT_QP_LAST_WQE_REACHED.
  int mtu = 4096;        // The port's active MTU in bytes: 256, 512, 1024, 2048 or 4096.
  int read_depth = 16;   // max_qp_rd_atom and max_qp_init_rd_atom.
  int qp_limit = 0;      // Where a device really runs out of QPs; 0 is at its stated max_qp.
  // Further IP addresses of this node, such as that of its daemon. rdma_resolve_addr takes them to
  // the node's port on the caller's rail, as if they were on the fabric.
  std::vector<std::string> addresses;
};

// How long control verbs on QPs take. Each device runs one command at a time.
struct CostModel {
  std::chrono::microseconds create{0};
  std::chrono::microseconds modify{0};
  std::chrono::microseconds destroy{0};
};

// Create and destroy follow rdma-core's published cmtime figures; modify is an assumption.
inline constexpr CostModel kAdapterCosts = {.create = std::chrono::microseconds(400),
                                            .modify = std::chrono::microseconds(150),
                                            .destroy = std::chrono::microseconds(500)};

// Rails cannot reach each other. Node i has the address 10.RAIL.0.0 + i + 1 in 10.RAIL.0.0/16.
struct FabricSpec {
  std::vector<NodeSpec> nodes;
  Link link = Link::kInfiniBand;
  int rails = 1;
  bool ip = true;  // False: librdmacm resolves no IP address, as on InfiniBand without IPoIB.
  bool memlock_limit = true;  // False: every process may pin as if it had CAP_IPC_LOCK.
  // With a seed, requests take time to arrive and to be answered, and several are under way at
  // once.
  std::optional<uint32_t> in_flight_seed;
  CostModel costs;
  // What each port carries in each direction, in bytes a microsecond, which is MB/s. 0 is no limit.
  uint32_t bandwidth = 0;
  // By rail, the CPUs that are near its device, as sysfs lists them: "0-3,8".
  std::map<int, std::string> local_cpus;
};

// Serves `fabric` on a Unix socket until SIGTERM or SIGINT, then removes the socket and returns.
// Call it in a single-threaded process of its own. `ready` is called once the socket listens.
// Whoever can reach the socket can use the fabric: its mode is 0666, so its directory decides.
void RunBroker(const FabricSpec& fabric, const std::string& socket_path,
               const std::function<void()>& ready);

// What a node's devices hold, summed over its rails.
struct NodeCounts {
  uint64_t domains = 0;
  uint64_t srqs = 0;
  uint64_t send_qps = 0;
  uint64_t recv_qps = 0;
  uint64_t rc_qps = 0;
  uint64_t contexts = 0;
  uint64_t pds = 0;
  uint64_t mrs = 0;
  uint64_t cqs = 0;
  uint64_t pinned_bytes = 0;  // By the registrations and rings of all its processes.
  // Payload that was sent or written to this node, or read from it. A reboot does not reset it.
  uint64_t delivered_bytes = 0;
  uint64_t route_queries = 0;           // On InfiniBand, each would go to the subnet manager.
  uint64_t rail_bytes[kMaxRails] = {};  // The same for each rail.
  // Receives of SRQs that a QP has taken for a message that has not arrived whole. They are lost if
  // that QP is destroyed or reset without having gone to ERR.
  uint64_t held_receives = 0;
  uint64_t lost_receives = 0;
};

// A connection to a running broker, for one thread at a time. Each call returns once it has taken
// effect. `rail` is an index or kAllRails.
class Control {
 public:
  explicit Control(const std::string& socket_path);
  Control(const Control&) = delete;
  Control& operator=(const Control&) = delete;
  ~Control();

  // Objects of a process that ended before the call are not counted.
  NodeCounts Counts(const std::string& node);

  // The live processes that opened a device of the node, in the broker's PID namespace.
  std::vector<pid_t> Processes(const std::string& node);

  // Raises IBV_EVENT_PORT_ERR or IBV_EVENT_PORT_ACTIVE. A port that is down drops every packet.
  void SetPort(const std::string& node, int rail, bool up);

  // Gives the port a new LID (InfiniBand) or IP address and GIDs (RoCE), and raises
  // IBV_EVENT_LID_CHANGE or IBV_EVENT_GID_CHANGE. Packets for the old address are dropped.
  void ChangeAddress(const std::string& node, int rail);

  // Drops every packet between this node and the others, while its port stays up.
  void SetCut(const std::string& node, int rail, bool cut);

  // Flips one bit in the next payload that is sent or written to the node.
  void CorruptNext(const std::string& node);

  // The next request that the node accepts from another node takes effect but is never
  // acknowledged, so its sender gets IBV_WC_RETRY_EXC_ERR.
  void LoseNextAck(const std::string& node);

  // The next send to the node that has more than one packet takes a receive, and the rest of it
  // never arrives. Its sender gets IBV_WC_RETRY_EXC_ERR.
  void LoseNextTail(const std::string& node);

  // While set, ibv_modify_qp gives EBUSY and changes nothing, as when firmware is overloaded.
  void RefuseModify(const std::string& node, int rail, bool refuse);

  // Takes the device away under running programs, as unloading its driver does, or brings it back.
  // Its contexts get IBV_EVENT_DEVICE_FATAL, lose their objects, and give EIO from then on.
  void SetPresent(const std::string& node, int rail, bool present);

  // Each QP on the rail takes this long to destroy; zero goes back to the fabric's cost model.
  void SetDestroyTime(const std::string& node, int rail, std::chrono::microseconds time);

  // Destroys all of the node's objects, whoever holds them, starts its numbers again and brings
  // its ports up. It ends no process: kill Processes() first. A survivor's contexts give EIO.
  void Reboot(const std::string& node);

 private:
  int socket_;
};

}  // namespace softhca

#endif  // SIM_SOFTHCA_CONTROL_H_
