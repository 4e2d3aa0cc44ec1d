// An FI_EP_RDM endpoint: what is bound to it, its options, and its life. Its entry points take the
// domain's lock.

#ifndef PROVIDER_API_ENDPOINT_H_
#define PROVIDER_API_ENDPOINT_H_

#include <rdma/fi_endpoint.h>

#include <memory>

#include "provider/api/engine.h"
#include "provider/api/event_queue.h"
#include "provider/api/reporter.h"

namespace xrcm::ofi {

class Endpoint;

// What the application holds: an endpoint, or an alias that differs only in its default flags.
struct Handle : fid_ep {
  using Fid = fid_ep;

  Endpoint* endpoint = nullptr;
  uint64_t send_flags = 0;
  uint64_t receive_flags = 0;
};

class Endpoint : public Handle, public Parent {
 public:
  static int Open(fid_domain* domain, fi_info* info, fid_ep** out, void* context);

  // These take the lock, and return 0 or a negative errno.
  ssize_t Send(Operation& operation);
  ssize_t Receive(Operation& operation);
  ssize_t Access(RmaOperation& operation);

 private:
  struct Alias;

  Endpoint(Domain* domain, const fi_info& info, void* context);

  static Endpoint& Of(struct fid* handle) { return *ObjectOf<Handle>(handle)->endpoint; }
  static int Close(struct fid* handle);
  static int Control(struct fid* handle, int command, void* argument);
  static int Bind(struct fid* handle, struct fid* other, uint64_t flags);
  static int SetName(struct fid* handle, void* name, size_t size);
  static int GetName(struct fid* handle, void* buffer, size_t* size);
  static ssize_t Cancel(struct fid* handle, void* context);
  static int GetOption(struct fid* handle, int level, int name, void* value, size_t* size);
  static int SetOption(struct fid* handle, int level, int name, const void* value, size_t size);

  int Enable();
  // What Send and Access do after their own checks. kStart is the Engine's function.
  template <auto kStart, typename AnyOperation>
  ssize_t Transmit(AnyOperation& operation);
  int BindQueue(CompletionQueue* queue, uint64_t flags);
  int BindCounter(Counter* counter, uint64_t flags);

  const Use<Domain> domain_;
  const uint64_t caps_;
  const size_t backlog_limit_;
  const bool orders_rma_;
  size_t min_multi_receive_room_ = 64;
  Address name_;  // The service name that it was given, if any.
  Use<AddressVector> addresses_;
  Use<EventQueue> events_;
  Reporter sent_, received_;
  RmaReporter initiated_{sent_}, served_{received_};
  std::unique_ptr<Engine> engine_;  // Once it is enabled.
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_ENDPOINT_H_
