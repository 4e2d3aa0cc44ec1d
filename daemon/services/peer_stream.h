// What the two ends of a Link stream share: reading, and writing in batches. gRPC's reactions only
// post to the loop, so all state is the loop thread's, but for that of the write in progress.
#ifndef DAEMON_SERVICES_PEER_STREAM_H_
#define DAEMON_SERVICES_PEER_STREAM_H_

#include <grpcpp/support/status.h>

#include <atomic>
#include <deque>

#include "daemon/core/events.h"
#include "daemon/system/loop.h"

namespace xrcm::daemon {

// `In` and `Out` are PeerRequests and PeerReplies, in the order that suits the end.
template <typename Reactor, typename In, typename Out>
class PeerStream : public Reactor {
 public:
  PeerStream(Loop& loop, Node& node, StreamId id) : loop_(loop), node_(node), id_(id) {}

  template <typename Message>
  void Queue(Message message) {
    if (closed_) return;
    const size_t size = message.ByteSizeLong();
    if (queued_.empty() || last_batch_bytes_ + size > kBatchBytes) {
      queued_.emplace_back();
      last_batch_bytes_ = 0;
    }
    last_batch_bytes_ += size;
    *queued_.back().add_messages() = std::move(message);
    // A new stream's queue tables can fill the queue at once, through no fault of the peer's. The
    // next stream starts from a snapshot, so nothing is lost with this one.
    if (queued_.size() > kMaxQueuedBatches && writing() &&
        node_.now - write_started_ > kLongestWrite) {
      Close({grpc::RESOURCE_EXHAUSTED, "it does not read what it is sent"});
    }
  }

  void Flush() {
    if (closed_ || queued_.empty()) return;
    if (write_.exchange(Write::kAwaited) != Write::kNone) return;
    outgoing_ = std::move(queued_.front());
    queued_.pop_front();
    if (queued_.empty()) write_ = Write::kRunning;
    write_started_ = node_.now;
    this->StartWrite(&outgoing_);
  }

  // An OK status means that the other end or the network ended the stream.
  void Close(const grpc::Status& why) {
    if (std::exchange(closed_, true)) return;
    queued_.clear();
    Stop(why);
  }

 protected:
  // Vets a batch before the core sees any of it.
  virtual grpc::Status Admit(const In& batch) = 0;
  // Called once. No read or write starts afterwards.
  virtual void Stop(const grpc::Status& why) = 0;

  void ReadNext() { this->StartRead(&incoming_); }
  bool writing() const { return write_ != Write::kNone; }

  Loop& loop_;
  Node& node_;
  const StreamId id_;

 private:
  // The end of a write wakes the loop only if that has more to send.
  enum class Write : uint8_t { kNone, kRunning, kAwaited };

  static constexpr size_t kBatchBytes = 1 << 20;
  static constexpr size_t kMaxQueuedBatches = 64;
  static constexpr Time kLongestWrite = std::chrono::seconds(5);

  // One batch at a time, so a peer that floods fills its own buffers and not the loop's inbox.
  void OnReadDone(bool ok) override {
    loop_.Post([this, ok] {
      if (!ok || closed_) return Close(grpc::Status::OK);
      const In batch = std::exchange(incoming_, {});
      if (const grpc::Status admitted = Admit(batch); !admitted.ok()) return Close(admitted);
      for (const auto& message : batch.messages()) Receive(node_, id_, message);
      ReadNext();
    });
  }

  void OnWriteDone(bool ok) override {
    outgoing_ = {};
    Write running = Write::kRunning;
    if (ok && write_.compare_exchange_strong(running, Write::kNone)) return;
    loop_.Post([this, ok] {
      write_ = Write::kNone;
      if (!ok) return Close(grpc::Status::OK);
      Flush();
    });
  }

  In incoming_;
  Out outgoing_;
  std::deque<Out> queued_;
  size_t last_batch_bytes_ = 0;
  Time write_started_{};
  std::atomic<Write> write_ = Write::kNone;
  bool closed_ = false;
};

}  // namespace xrcm::daemon

#endif  // DAEMON_SERVICES_PEER_STREAM_H_
