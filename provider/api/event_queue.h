// An event queue. It gets the results of inserts into an asynchronous address vector, the failure
// of an endpoint, and what the application writes to it. Any thread, with or without a domain's
// lock.

#ifndef PROVIDER_API_EVENT_QUEUE_H_
#define PROVIDER_API_EVENT_QUEUE_H_

#include <rdma/fi_eq.h>

#include <deque>
#include <mutex>
#include <string>

#include "provider/api/error_data.h"
#include "provider/api/fabric.h"
#include "provider/api/wait_object.h"
#include "provider/common/failure.h"

namespace xrcm::ofi {

class EventQueue : public fid_eq, public Parent {
 public:
  using Fid = fid_eq;

  static int Open(fid_fabric* fabric, fi_eq_attr* attr, fid_eq** out, void* context);

  void Push(uint32_t type, const void* bytes, size_t size);
  void PushError(const fi_eq_entry& fields, const Failure& failure);

  WaitObject& wait_object() { return wait_; }
  int Control(int command, void* argument) { return wait_.Control(command, argument); }
  // -FI_EAGAIN if there is something to read.
  int ArmUnlessReady();

 private:
  struct Event {
    uint32_t type;
    std::string bytes;
  };
  struct Error {
    fi_eq_entry fields;
    Failure failure;
  };

  EventQueue(Fabric* fabric, const fi_eq_attr& attr, void* context);

  static ssize_t Read(fid_eq* eq, uint32_t* type, void* buffer, size_t size, uint64_t flags);
  static ssize_t ReadError(fid_eq* eq, fi_eq_err_entry* out, uint64_t flags);
  static ssize_t WaitAndRead(fid_eq* eq, uint32_t* type, void* buffer, size_t size, int timeout_ms,
                             uint64_t flags);
  static ssize_t Write(fid_eq* eq, uint32_t type, const void* buffer, size_t size, uint64_t flags);

  const Use<Fabric> fabric_;
  const bool writable_;
  std::mutex mutex_;
  std::deque<Event> events_;
  std::deque<Error> errors_;  // They are read before any event.
  ErrorData error_data_;
  WaitObject wait_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_EVENT_QUEUE_H_
