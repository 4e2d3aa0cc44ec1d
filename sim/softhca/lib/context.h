// An open device: its line to the broker, and the objects made through it. Any thread may use it.

#ifndef SIM_SOFTHCA_LIB_CONTEXT_H_
#define SIM_SOFTHCA_LIB_CONTEXT_H_

#include <infiniband/verbs.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "sim/softhca/common/wire.h"
#include "sim/softhca/lib/locked_memory.h"
#include "sim/softhca/lib/node.h"
#include "sim/softhca/lib/remote_memory.h"
#include "sim/softhca/lib/retrier.h"

namespace softhca {

// What all verbs objects share. Their Context owns them, and its lock guards these fields. When it
// closes they go in any order, so a destructor touches no other object.
class Object {
 public:
  virtual ~Object() = default;

  // Names this object in an event.
  virtual void Fill(ibv_async_event& /*event*/) {}

  PinnedPages pinned;

 private:
  friend class Context;

  uint64_t key_ = 0;
  uint32_t users_ = 0;
  uint32_t unacknowledged_ = 0;
  std::array<Object*, 4> uses_ = {};
};

class Context : private verbs_context {
 public:
  // Null with errno on failure.
  static Context* Open(Device& device);
  // Destroys nothing on the device: objects live on while a copy of cmd_fd does.
  static void Close(Context* context);

  static Context& Of(ibv_context* context) {
    return *static_cast<Context*>(verbs_get_ctx(context));
  }
  verbs_context& verbs() { return *this; }

  const Arena& arena() const { return arena_; }
  DeviceRecord& device() const { return device_; }
  NodeRecord& node() const { return *node_.record; }
  ContextRecord& record() const { return *arena_.At<ContextRecord>(page_); }
  Page page() const { return page_; }
  uint32_t serial() const { return serial_; }
  Retrier& retrier() { return retrier_; }
  RemoteMemory& remote_memory() { return remote_memory_; }

  // Numbers the context's send queues, in the order of their creation.
  uint32_t NextSendQueue() { return send_queues_++; }

  // 0, or the errno that any command would give: once the device has gone, or in a forked child.
  int CheckUsable() const;

  // Has the broker run a command, and takes as long as the cost model says.
  [[gnu::noinline]] Reply Command(const Request& request, int fd = -1, Fd* received = nullptr);
  // For a request that gets no reply.
  void Tell(const Request& request) { SendMessage(socket_.get(), &request, sizeof(request), -1); }

  // Keeps an object, and makes what it `uses` busy. `handle` is the broker's, or else zero.
  template <typename T>
  T* Keep(std::unique_ptr<T> object, uint32_t handle, std::array<Object*, 4> uses = {}) {
    T* kept = object.get();
    Insert(std::move(object), handle, uses);
    return kept;
  }
  // 0, or the errno of an attempt to destroy the object.
  int CheckUnused(const Object& object);
  // Whether the device has gone, and its objects with it. Linux then lets every destroy succeed.
  bool HasLostObjects() const;
  // Frees the object once all its events have been acknowledged.
  void Erase(Object& object);

  // Reads an async_fd or a channel. `*object` is null for an event of the port or the device.
  // Gives 0 or an errno.
  int ReadEvent(int fd, uint32_t* type, Object** object);
  void Acknowledge(Object& object, uint32_t count);

  // An index in the device's table of memory regions; zero if there is none left.
  uint32_t TakeMrIndex();
  void GiveMrIndex(uint32_t index);

 private:
  Context(Device& device, Fd socket, Fd events, Page page);

  void Insert(std::unique_ptr<Object> object, uint32_t handle, std::array<Object*, 4> uses);

  const Node& node_;
  const Arena arena_;
  DeviceRecord& device_;
  const Page page_;
  const uint32_t serial_;
  const pid_t opener_ = getpid();
  Fd socket_;
  Fd events_;
  std::mutex socket_mutex_;
  std::atomic<uint32_t> send_queues_ = 0;

  std::mutex mutex_;
  std::condition_variable acknowledged_;
  std::unordered_map<uint64_t, std::unique_ptr<Object>> objects_;
  uint64_t last_local_key_ = UINT32_MAX;
  std::vector<uint32_t> free_mr_indices_;

  RemoteMemory remote_memory_;
  Retrier retrier_;
};

// Each fills in the calls of its file that <infiniband/verbs.h> makes through the context.
void InstallDeviceOps(verbs_context& verbs);
void InstallDomainOps(verbs_context& verbs);
void InstallCqOps(verbs_context& verbs);
void InstallSrqOps(verbs_context& verbs);
void InstallQpOps(verbs_context& verbs);

}  // namespace softhca

#endif  // SIM_SOFTHCA_LIB_CONTEXT_H_
