// The broker's state and rules: every object that Linux and an adapter's firmware would keep. It
// belongs to the broker's one thread, and never blocks.

#ifndef SIM_SOFTHCA_BROKER_KERNEL_H_
#define SIM_SOFTHCA_BROKER_KERNEL_H_

#include <sys/socket.h>

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "sim/softhca/broker/connection_manager.h"
#include "sim/softhca/broker/event_queue.h"
#include "sim/softhca/broker/resources.h"
#include "sim/softhca/broker/sysfs.h"
#include "sim/softhca/common/wire.h"
#include "sim/softhca/control.h"

namespace softhca {

class Kernel {
 public:
  struct Context;

  // `backlog_epoll` is for the EventQueues, and `sysfs` is the SysfsDirectory. Throws if the fabric
  // is not valid.
  Kernel(const FabricSpec& spec, int backlog_epoll, const std::string& sysfs);
  ~Kernel();

  // Serves the request of the connection with that key. `context` is its own: null until it opens
  // a device.
  void Handle(uint64_t key, const ucred& peer, Context*& context, Call& call);

  // The process that opened the context has ended. Copies of its cmd_fd may live on.
  void ProcessEnded(Context& context);

  // The last copy of the context's cmd_fd has been closed.
  void Close(Context& context);

  ConnectionManager& connection_manager() { return connection_manager_; }

 private:
  using Inode = std::pair<dev_t, ino_t>;

  struct Domain {
    Fd file;  // Pins the inode. A private domain has none.
    Inode inode;
    uint32_t handles = 0;
  };

  // The receive that a QP has taken for a message that has not arrived whole.
  struct HeldReceive {
    Sink sink;
    SharedQueue::Claimed taken;
  };

  struct Qp {
    Context* creator;  // Null once its handle is gone; no other handle gets events.
    uint32_t creator_handle;
    uint32_t handles = 1;
    Page send_cq;
    bool owns_queue;
    uint32_t established = 0;  // The serial of the life that has raised IBV_EVENT_COMM_EST.
    std::optional<HeldReceive> held;
  };

  struct Cq {
    Context* owner;
    uint32_t handle;
    uint32_t channel;
  };

  struct Queue {
    Context* owner;
    uint32_t handle;
    uint32_t srqn;  // Zero for an RC QP's own queue.
  };

  struct Device {
    DeviceRecord* record;
    SysfsEntry sysfs;
    NumberPool qpns;
    NumberPool srqns{kFirstSrqn, kMaxSrqs};
    NumberPool mr_blocks{1, kMaxMrs / kMrsPerBlock - 1};
    std::unordered_map<uint32_t, Qp> qps;
    std::unordered_map<uint32_t, Domain> domains;
    std::map<Inode, uint32_t> domain_by_inode;
    std::set<Context*> contexts;
    Clock::time_point busy_until;
    Clock::duration destroy_time;
    bool configured;  // False on a node without devices.
    bool raises_last_wqe;
    bool refuses_modify = false;
    uint32_t address_changes = 0;
    uint64_t lost_receives = 0;
  };

  // These give 0 or an errno.
  int HandleFabric(const ucred& peer, Context*& context, Call& call);
  int HandleVerb(Context& context, Call& call);
  int HandleReport(Context& context, Call& call);

  // kernel.cc: contexts, domains, CQs and SRQs.
  int Copy(const Context& sender, const Request& request);
  int OpenDevice(const ucred& peer, Context*& context, Call& call);
  void DestroyObjects(Context& context);
  int OpenXrcd(Context& context, Call& call);
  int CloseXrcd(Context& context, uint32_t handle);
  int CreateCq(Context& context, Call& call);
  int DestroyCq(Context& context, uint32_t handle);
  int CreateSrq(Context& context, Call& call);
  int DestroySrq(Context& context, uint32_t handle);
  Page CreateQueue(Context& context, const Request& request, Queue queue);
  void DestroyQueue(Page page);
  void NotifyCq(Page page, uint64_t position, bool solicited);
  void OverrunCq(Page page);
  void Complete(const Sink& sink, const SharedQueue::Claimed& taken);
  void RecoverClaims(const Context& context, const Sink& sink);

  // kernel_qp.cc
  int CreateQp(Context& context, Call& call);
  int OpenQp(Context& context, Call& call);
  int ModifyQp(Context& context, Call& call);
  int DestroyQp(Context& context, uint32_t handle, Reply* reply);
  void Establish(Device& device, uint32_t qpn, uint32_t serial);
  void FailQp(Device& device, uint32_t qpn, uint32_t serial, int64_t event);
  Qp* FindQp(Device& device, uint32_t qpn, uint32_t serial);
  int HoldReceive(Device& device, const Request& request);
  int ResumeReceive(const Context& sender, Device& device, Call& call);
  void LoseHeldReceive(Device& device, Qp& qp);
  void Flush(const Sink& sink, const SharedQueue::Claimed& taken, uint32_t qpn);

  // kernel_control.cc: the fabric's description, counts and faults.
  void AddNode(const FabricSpec& fabric, int index, const std::string& sysfs);
  int HandleControl(Call& call);
  void ControlDevice(Device& device, Call& call);
  void AssignAddress(Device& device);
  void Count(const Device& device, NodeCounts& counts) const;
  void Remove(Device& device);
  void Add(Device& device);

  Device* FindDevice(int node, int rail);
  // Queues a command behind the device's others, and says when it will be done.
  static Clock::time_point Occupy(Device& device, Clock::duration time);
  uint32_t NextSerial() { return ++last_serial_ != 0 ? last_serial_ : ++last_serial_; }

  const CostModel costs_;
  const int backlog_epoll_;
  PageAllocator pages_;
  const Arena arena_;
  FabricRecord& fabric_;
  ConnectionManager connection_manager_;
  std::vector<Device> devices_;  // By node, then rail.
  std::map<std::string, int> node_by_name_;
  std::map<std::string, int> node_by_address_;
  std::unordered_map<Page, std::unique_ptr<Context>> contexts_;
  std::unordered_map<Page, Cq> cqs_;
  std::unordered_map<Page, Queue> queues_;
  // When recently closed contexts will have finished destroying their QPs, by serial.
  std::map<uint32_t, Clock::time_point> closing_;
  std::vector<char> copy_buffer_;
  uint32_t last_serial_ = 0;
};

// One open of a device. The maps go by handle.
struct Kernel::Context {
  explicit Context(int backlog_epoll) : events(backlog_epoll) {}

  uint32_t NextHandle() { return ++last_handle != 0 ? last_handle : ++last_handle; }

  Device* device;
  Page page;
  ContextRecord* record;
  ucred peer;
  Fd memory;
  EventQueue<Event> events;
  uint32_t last_handle = 0;
  std::unordered_map<uint32_t, uint32_t> xrcds;
  std::unordered_map<uint32_t, uint32_t> qps;
  std::unordered_map<uint32_t, Page> cqs;
  std::unordered_map<uint32_t, Page> srqs;
  std::unordered_map<uint32_t, EventQueue<Event>> channels;
  std::vector<uint32_t> mr_blocks;
};

}  // namespace softhca

#endif  // SIM_SOFTHCA_BROKER_KERNEL_H_
