// An event queue. Every control operation of the provider is synchronous, so it only ever holds
// what the application writes to it. Any thread.

#ifndef PROVIDER_API_EVENT_QUEUE_H_
#define PROVIDER_API_EVENT_QUEUE_H_

#include <rdma/fi_eq.h>

#include <deque>
#include <mutex>
#include <string>

#include "provider/api/fabric.h"

namespace xrcm::ofi {

class EventQueue : public fid_eq, public Parent {
 public:
  using Fid = fid_eq;

  static int Open(fid_fabric* fabric, fi_eq_attr* attr, fid_eq** out, void* context);

 private:
  struct Event {
    uint32_t type;
    std::string bytes;
  };

  EventQueue(Fabric* fabric, const fi_eq_attr& attr, void* context);

  static ssize_t Read(fid_eq* eq, uint32_t* type, void* buffer, size_t size, uint64_t flags);
  static ssize_t WaitAndRead(fid_eq* eq, uint32_t* type, void* buffer, size_t size, int timeout_ms,
                             uint64_t flags);
  static ssize_t Write(fid_eq* eq, uint32_t type, const void* buffer, size_t size, uint64_t flags);

  const Use<Fabric> fabric_;
  const bool writable_;
  const bool waitable_;
  std::mutex mutex_;
  std::deque<Event> events_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_EVENT_QUEUE_H_
