// The arena: one sparse memfd that the broker and every process of a fabric map. It holds what an
// adapter keeps in its own memory, so that a sender can play both ends of the wire by itself.
//
// The broker allocates pages and writes the tables, unless a field says otherwise. Freed pages read
// as zeros and are not handed out again until the whole arena has been used, so a sender that was
// stopped in mid-request wakes up to harmless memory.

#ifndef SIM_SOFTHCA_COMMON_LAYOUT_H_
#define SIM_SOFTHCA_COMMON_LAYOUT_H_

#include <infiniband/verbs.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/uio.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "sim/softhca/control.h"

namespace softhca {

// An offset in the arena, in pages. Zero is none.
using Page = uint32_t;
inline constexpr size_t kPageBytes = 4096;
// Address space, not memory. Valgrind cannot map much more.
inline constexpr size_t kArenaBytes = size_t{32} << 30;

// The device's limits are about those of a ConnectX adapter.
inline constexpr uint32_t kMaxQps = 1 << 17;
inline constexpr uint32_t kMaxSrqs = 1 << 16;
inline constexpr uint32_t kMaxMrs = 1 << 17;
inline constexpr uint32_t kMaxWrs = 1 << 15;
inline constexpr uint32_t kMaxCqes = (1 << 22) - 1;
inline constexpr uint32_t kMaxSges = 30;
inline constexpr uint32_t kMaxSrqSges = 31;
inline constexpr uint32_t kMaxMessage = 1 << 30;
inline constexpr uint8_t kPort = 1;

inline constexpr uint32_t kFirstSrqn = 0x40;
inline constexpr uint32_t kMask24 = 0xffffff;
// Contexts take memory keys from the broker in blocks, and register memory without it.
inline constexpr uint32_t kMrsPerBlock = 32;

// Where a QP's receives come from and where they complete.
struct Sink {
  Page queue;
  Page cq;
  uint32_t id;  // Names the queue to the CQ's owner.
};

// What a sender must see of a QP at one instant. The serial changes whenever the record starts a
// new life, by creation or RESET; it is zero in a free record.
struct alignas(8) QpStatus {
  uint32_t serial;
  uint32_t state : 8;
  uint32_t expected_psn : 24;  // Advanced by the sender.
};

struct alignas(64) QpRecord {
  std::atomic<QpStatus> status;
  ibv_qp_type type;
  uint32_t xrcd;  // XRC_RECV only.
  uint32_t pd;    // RC only, as is `sink`.
  Sink sink;
  // Written by the QP's owner: where it is taking a receive. The broker tidies there if it dies.
  Sink delivering;
  ibv_qp_attr attr;  // But for the state and rq_psn; the QP's owner advances sq_psn.
};

// Written by the context that holds its block.
struct MrRecord {
  // Whether the owner's range has lost its pages. The first time, it tells the user so.
  [[gnu::noinline]] bool HasLost(uint64_t start, uint64_t bytes);

  std::atomic<uint32_t> key;  // Index << 8 | variant, or zero while free.
  uint32_t pd;
  uint32_t access;
  uint8_t variant;
  std::atomic<bool> loss_reported;
  uint64_t iova;
  uint64_t length;
  uint64_t address;
  // The owner's addresses at which the registered pages are no longer mapped; see MappingWatch.
  std::atomic<uint64_t> lost_begin;
  std::atomic<uint64_t> lost_end;
};

// A copy in progress to or from a context's memory; see RemoteMemory.
struct Transfer {
  std::atomic<uint64_t> ticket;  // The copier's context page << 32 | a count, or zero while free.
  std::atomic<uint32_t> key;
  iovec segment;
};

struct ContextRecord {
  // A robust lock that a thread of the owner holds, so that the kernel marks the owner's death here
  // before its parent can learn of it.
  pthread_mutex_t life;
  uint32_t serial;
  pid_t pid;                    // In the broker's PID namespace.
  std::atomic<bool> running;    // False once the broker has seen the process end.
  std::atomic<bool> destroyed;  // By a reboot, or with its device.
  alignas(64) std::atomic<uint32_t> pds;
  std::atomic<uint32_t> mrs;
  std::atomic<uint64_t> pinned_pages;
  alignas(64) std::atomic<uint32_t> transfers_used;
  Transfer transfers[120];

  // The process has died or called exec, or the context has been closed.
  bool Ended() const {
    return (__atomic_load_n(&life.__data.__lock, __ATOMIC_RELAXED) & FUTEX_OWNER_DIED) != 0 ||
           !running.load(std::memory_order_relaxed);
  }
};
static_assert(sizeof(ContextRecord) <= kPageBytes);

struct DeviceRecord {
  uint16_t node;
  uint8_t rail;
  uint32_t first_qpn;
  // Tables by number, made when the device is first opened. `qps` is set last.
  std::atomic<Page> qps;
  Page srqs;
  Page mrs;
  std::atomic<bool> present;         // False on a node without devices, and after a removal.
  std::atomic<uint32_t> generation;  // How often it has come back after a removal.
  std::atomic<bool> up;
  std::atomic<bool> cut;
  std::atomic<uint16_t> lid;
  std::atomic<uint32_t> ip;  // In host order.
  mutable std::atomic<uint64_t> route_queries;
  alignas(64) pthread_mutex_t atomics;
  // With a bandwidth: until when each direction of the port is taken, in the ticks of Clock.
  alignas(64) std::atomic<int64_t> sending_until;
  std::atomic<int64_t> receiving_until;
  // Senders spread over the counters, so that they seldom share a cache line.
  struct alignas(64) {
    std::atomic<uint64_t> bytes;
  } delivered[8];
};

struct NodeRecord {
  char name[64];
  bool xrc;
  ibv_mtu mtu;
  uint8_t read_depth;
  // Faults that the next sender takes.
  std::atomic<bool> corrupt;
  std::atomic<bool> lose_ack;
  std::atomic<bool> lose_tail;
  DeviceRecord devices[kMaxRails];
};

// At the start of the arena.
struct FabricRecord {
  // Names one of librdmacm's ids, for the library or the broker. It is never zero.
  uint32_t NextCmId() {
    const uint32_t handle = ++last_cm_id;
    return handle != 0 ? handle : ++last_cm_id;
  }

  Link link;
  bool ip;
  bool memlock_limit;
  std::optional<uint32_t> in_flight_seed;
  uint32_t bandwidth;
  int rails;
  int node_count;
  uint64_t pid_namespace;
  // Changes with any port's state or address; senders then look their routes up again.
  std::atomic<uint32_t> epoch;
  alignas(64) std::atomic<uint32_t> last_pd;
  std::atomic<uint32_t> last_cm_id;
  NodeRecord nodes[kMaxNodes];
};

// A process's view of the arena. It owns nothing; any thread may use it.
class Arena {
 public:
  explicit Arena(void* base) : base_(static_cast<char*>(base)) {}

  template <typename T>
  T* At(Page page) const {
    return reinterpret_cast<T*>(base_ + page * kPageBytes);
  }

  FabricRecord& fabric() const { return *At<FabricRecord>(0); }
  NodeRecord& NodeOf(const DeviceRecord& device) const { return fabric().nodes[device.node]; }

  // The record for a number, in use or not; null if the number is out of range.
  QpRecord* Qp(const DeviceRecord& device, uint32_t qpn) const {
    const Page table = device.qps.load(std::memory_order_acquire);
    const uint32_t index = qpn - device.first_qpn;
    return table != 0 && index < kMaxQps ? At<QpRecord>(table) + index : nullptr;
  }
  std::atomic<Page>* Srq(const DeviceRecord& device, uint32_t srqn) const {
    const uint32_t index = srqn - kFirstSrqn;
    return index < kMaxSrqs ? At<std::atomic<Page>>(device.srqs) + index : nullptr;
  }
  MrRecord* Mr(const DeviceRecord& device, uint32_t key) const {
    const uint32_t index = key >> 8;
    return index != 0 && index < kMaxMrs ? At<MrRecord>(device.mrs) + index : nullptr;
  }

  // Checks a key as an adapter does, and gives the owner's address for `iova`; null if refused.
  char* Translate(const DeviceRecord& device, uint32_t key, uint32_t pd, uint64_t iova,
                  uint64_t length, uint32_t access) const {
    MrRecord* mr = Mr(device, key);
    if (mr == nullptr || mr->key.load() != key) return nullptr;
    const uint64_t offset = iova - mr->iova;
    if (mr->pd != pd || (mr->access & access) != access || offset > mr->length ||
        length > mr->length - offset) {
      return nullptr;
    }
    const uint64_t address = mr->address + offset;
    if (mr->lost_end.load() != 0 && mr->HasLost(address, length)) return nullptr;
    return reinterpret_cast<char*>(address);
  }

 private:
  char* base_;
};

// What stands in for /sys/class/infiniband. The broker keeps it beside its socket.
inline std::string SysfsDirectory(const std::string& socket_path) { return socket_path + ".sysfs"; }
// Below that, each node has a directory with its devices.
inline std::string SysfsPath(const std::string& sysfs, const NodeRecord& node, int rail) {
  return sysfs + "/" + node.name + "/softhca" + std::to_string(rail);
}

inline constexpr uint32_t MtuBytes(ibv_mtu mtu) { return 128U << mtu; }

}  // namespace softhca

#endif  // SIM_SOFTHCA_COMMON_LAYOUT_H_
