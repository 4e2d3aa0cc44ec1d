// The base of both ends of a stream between daemons: it reads, and writes in batches. gRPC's
// callbacks only post tasks to the loop, so all state belongs to the loop thread, except that of
// the write in progress. Each stream deletes itself once gRPC is done with it.
#ifndef DAEMON_SERVICES_PEER_STREAM_H_
#define DAEMON_SERVICES_PEER_STREAM_H_

#include <grpcpp/support/status.h>

#include <atomic>
#include <deque>

#include "daemon/core/node.h"
#include "daemon/system/loop.h"

namespace xrcm::daemon {

// `In` and `Out` are PeerRequests and PeerReplies on the accepting end, and the reverse on the
// dialling end.
template <typename Reactor, typename In, typename Out>
class PeerStream : public Reactor {
 public:
  PeerStream(Loop& loop, Node& node, StreamId id) : loop_(loop), node_(node), id_(id) {}

  template <typename Message>
  void QueueMessage(Message message) {
    if (closed_) return;
    const size_t size = message.ByteSizeLong();
    if (queued_.empty() || last_batch_bytes_ + size > kBatchBytes) {
      queued_.emplace_back();
      last_batch_bytes_ = 0;
    }
    last_batch_bytes_ += size;
    *queued_.back().add_messages() = std::move(message);
    // A long backlog alone is not the peer's fault, since a new stream sends whole lists of queues
    // at once. So the stream is closed only if a write is stuck too. That loses nothing: the next
    // stream starts from a snapshot.
    if (queued_.size() > kMaxQueuedBatches && writing() &&
        node_.now() - write_started_ > kLongestWrite) {
      Close({grpc::RESOURCE_EXHAUSTED, "it does not read what it is sent"});
    }
  }

  void Flush() {
    if (closed_ || queued_.empty()) return;
    if (write_.exchange(Write::kAwaited) != Write::kNone) return;
    outgoing_ = std::move(queued_.front());
    queued_.pop_front();
    if (queued_.empty()) write_ = Write::kRunning;
    write_started_ = node_.now();
    this->StartWrite(&outgoing_);
  }

  // An OK status means that the other end or the network ended the stream.
  void Close(const grpc::Status& why) {
    if (std::exchange(closed_, true)) return;
    queued_.clear();
    OnClosed(why);
  }

 protected:
  // Checks a batch before the core sees any of it. An error closes the stream.
  virtual grpc::Status CheckBatch(const In& batch) = 0;
  // Called once. No read or write starts afterwards.
  virtual void OnClosed(const grpc::Status& why) = 0;

  void ReadNext() { this->StartRead(&incoming_); }
  bool writing() const { return write_ != Write::kNone; }

  Loop& loop_;
  Node& node_;
  const StreamId id_;

 private:
  // kAwaited is a running write with more queued behind it. Only the end of such a write wakes the
  // loop.
  enum class Write : uint8_t { kNone, kRunning, kAwaited };

  static constexpr size_t kBatchBytes = 1 << 20;
  static constexpr size_t kMaxQueuedBatches = 64;
  static constexpr Time kLongestWrite = std::chrono::seconds(5);

  // One batch at a time, so a peer that floods fills its own buffers and not the loop's inbox.
  void OnReadDone(bool ok) override {
    loop_.RunOrPost([this, ok] {
      if (!ok || closed_) return Close(grpc::Status::OK);
      const In batch = std::exchange(incoming_, {});
      if (const grpc::Status admitted = CheckBatch(batch); !admitted.ok()) return Close(admitted);
      for (const auto& message : batch.messages()) node_.OnPeerMessage(id_, message);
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
