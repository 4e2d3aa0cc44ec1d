// Creates an endpoint's send QPs before they are asked for, when the application has said how many
// nodes it expects. Such a *spare* waits in INIT. The Connector owns this. Any thread may call
// Take and StartDestroying; the rest is for the endpoint's thread.
#ifndef CLIENT_LIB_ENDPOINT_SPARE_SEND_QPS_H_
#define CLIENT_LIB_ENDPOINT_SPARE_SEND_QPS_H_

#include <atomic>
#include <mutex>
#include <vector>

#include "client/lib/endpoint/context.h"
#include "client/lib/endpoint/resources.h"

namespace xrcm::client {

class SpareSendQps {
 public:
  SpareSendQps(EndpointContext& context, const EndpointResources& resources)
      : context_(context), resources_(resources), creations_(context.domain.verbs_thread()) {}

  // It creates fewer if their rings would take over a quarter of the limit on pinned memory.
  void StartCreating(uint32_t count);
  // Sets `depth` to what the QP has. If there is no spare, the caller creates one of the expected
  // QPs itself.
  verbs::SendQp Take(RingSize& depth);
  // No more are created afterwards.
  void StartDestroying();
  // For the end of the endpoint. It waits for the device.
  void Close();

 private:
  struct Spare {
    verbs::SendQp qp;
    RingSize depth;
    uint16_t pkey_index = 0;
  };

  void CreateOne();
  void DestroyAll();
  void ExpireLater();

  EndpointContext& context_;
  const EndpointResources& resources_;
  std::atomic<bool> started_ = false;
  std::atomic<bool> ended_ = false;

  // Held while a spare is being created, so that Take gets that one. Never take the domain's lock
  // under it: StartDestroying is called under that.
  std::mutex mutex_;
  std::vector<Spare> ready_;
  uint32_t to_create_ = 0;
  std::atomic<bool> active_ = false;  // One was created or taken since the last look.
  // Apart from the endpoint's other jobs, so that those do not wait for all the spares.
  VerbsThread::Queue creations_;
};

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_SPARE_SEND_QPS_H_
