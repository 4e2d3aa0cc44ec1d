#include "client/lib/channel.h"

#include <grpc/byte_buffer_reader.h>
#include <grpc/grpc.h>
#include <grpc/grpc_posix.h>
#include <grpc/grpc_security.h>
#include <grpc/support/log.h>
#include <sys/socket.h>

#include <algorithm>
#include <charconv>

#include "base/escape.h"
#include "base/try.h"
#include "client/lib/sockets.h"
#include "proto/constants.h"

namespace xrcm::client {
namespace {

constexpr Milliseconds kFirstRetryPause{1};
constexpr Milliseconds kLongestRetryPause{200};

void InitGrpc() {
  static std::once_flag once;
  std::call_once(once, [] {
    // This copy of gRPC is the library's alone, so the application's keeps its log.
    gpr_set_log_function([](gpr_log_func_args*) {});
    grpc_init();
  });
}

std::string_view ViewOf(const grpc_slice& slice) {
  return {reinterpret_cast<const char*>(GRPC_SLICE_START_PTR(slice)), GRPC_SLICE_LENGTH(slice)};
}

gpr_timespec ToGpr(Deadline deadline) {
  if (deadline == Deadline::max()) return gpr_inf_future(GPR_CLOCK_MONOTONIC);
  const auto left = std::chrono::ceil<Milliseconds>(deadline - Clock::now());
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_millis(left.count(), GPR_TIMESPAN));
}

grpc_arg IntegerArgument(const char* key, int value) {
  return {GRPC_ARG_INTEGER, const_cast<char*>(key), {.integer = value}};
}

}  // namespace

struct Channel::Call {
  Rpc rpc;
  bool sent = false;
  Milliseconds pause = kFirstRetryPause;
};

// One try of a call, or of each call of a series in turn. It has one batch of operations in
// progress at a time.
struct Channel::Try {
  ~Try() {
    grpc_byte_buffer_destroy(request);
    grpc_byte_buffer_destroy(reply);
    grpc_metadata_array_destroy(&headers);
    grpc_metadata_array_destroy(&trailers);
    grpc_slice_unref(details);
    if (handle != nullptr) grpc_call_unref(handle);
  }

  grpc_op ReceiveMessage() {
    return {GRPC_OP_RECV_MESSAGE, 0, nullptr, {.recv_message = {&reply}}};
  }
  grpc_op ReceiveStatus() {
    ending = true;
    return {GRPC_OP_RECV_STATUS_ON_CLIENT,
            0,
            nullptr,
            {.recv_status_on_client = {&trailers, &status, &details, nullptr}}};
  }

  // The daemon's own errno, or 0.
  int Refusal() const {
    int code = 0;
    for (size_t i = 0; i < trailers.count; ++i) {
      if (ViewOf(trailers.metadata[i].key) != protocol::kErrnoMetadata) continue;
      const std::string_view text = ViewOf(trailers.metadata[i].value);
      std::from_chars(text.begin(), text.end(), code);
    }
    return code;
  }

  bool Deliver() {
    grpc_byte_buffer_reader reader;
    if (grpc_byte_buffer_reader_init(&reader, reply) == 0) return false;
    const grpc_slice bytes = grpc_byte_buffer_reader_readall(&reader);
    grpc_byte_buffer_reader_destroy(&reader);
    const bool decoded = call->rpc.on_message(ViewOf(bytes));
    grpc_slice_unref(bytes);
    return decoded;
  }

  std::shared_ptr<Call> call;
  std::shared_ptr<grpc_channel> link;
  grpc_call* handle = nullptr;
  grpc_byte_buffer* request = nullptr;
  grpc_byte_buffer* reply = nullptr;
  grpc_metadata_array headers{};
  grpc_metadata_array trailers{};
  grpc_status_code status = GRPC_STATUS_UNKNOWN;
  grpc_slice details = grpc_empty_slice();
  bool started = false;
  bool overdue = false;
  bool ending = false;
  bool answered = false;
  bool garbled = false;
};

Status Channel::Start() {
  {
    const std::lock_guard lock(mutex_);
    if (Status link = EnsureLink(); !link && link.code() != EAGAIN) return link;
  }
  InitGrpc();
  completions_ = grpc_completion_queue_create_for_next(nullptr);
  return thread_.Start("xrcm-rpc", [this] {
    for (;;) {
      const grpc_event event =
          grpc_completion_queue_next(completions_, gpr_inf_future(GPR_CLOCK_MONOTONIC), nullptr);
      if (event.type == GRPC_QUEUE_SHUTDOWN) return;
      Try& attempt = *static_cast<Try*>(event.tag);
      try {
        Advance(attempt, event.success != 0);
      } catch (const std::bad_alloc&) {
        // Whoever waits for the call has a deadline. That is kinder than aborting the host.
        const std::lock_guard lock(mutex_);
        tries_.erase(&attempt);
        idle_.notify_all();
      }
    }
  });
}

void Channel::Stop() {
  {
    std::unique_lock lock(mutex_);
    if (std::exchange(stopped_, true)) return;
    for (const auto& [attempt, owner] : tries_) grpc_call_cancel(attempt->handle, nullptr);
    idle_.wait(lock, [this] { return tries_.empty(); });
    resting_.clear();
    link_.reset();
  }
  if (completions_ == nullptr) return;
  grpc_completion_queue_shutdown(completions_);
  thread_.Join();
  grpc_completion_queue_destroy(completions_);
}

void Channel::Send(Rpc rpc) { Begin(std::make_shared<Call>(Call{std::move(rpc)})); }

Status Channel::EnsureLink() {
  if (link_ != nullptr) return {};
  XRCM_ASSIGN_OR_RETURN(Fd connected, Dial(socket_, SOCK_STREAM));
  InitGrpc();
  grpc_arg arguments[] = {
      // Bandwidth probes would only wake both ends after each call.
      IntegerArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0),
      IntegerArgument(GRPC_ARG_ENABLE_CHANNELZ, 0),
      IntegerArgument(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, -1),
  };
  const grpc_channel_args list{std::size(arguments), arguments};
  grpc_channel_credentials* none = grpc_insecure_credentials_create();
  link_.reset(grpc_channel_create_from_fd("xrcmd", connected.Release(), none, &list),
              grpc_channel_destroy);
  grpc_channel_credentials_release(none);
  return {};
}

void Channel::Begin(const std::shared_ptr<Call>& call) {
  const std::string request = call->rpc.request(call->sent);
  std::unique_lock lock(mutex_);
  if (stopped_) return;
  if (const Status link = EnsureLink(); !link) {
    lock.unlock();
    return Retry(call, link.error().message);
  }
  call->sent = true;
  const Rpc::Shape shape = call->rpc.shape;
  const std::shared_ptr<Try> attempt = TakeStream(call->rpc);
  if (shape == Rpc::Shape::kOneOfASeries) SetAlarm(call->rpc.deadline);
  tries_.emplace(attempt.get(), attempt);
  attempt->call = call;
  grpc_slice bytes = grpc_slice_from_copied_buffer(request.data(), request.size());
  attempt->request = grpc_raw_byte_buffer_create(&bytes, 1);
  grpc_slice_unref(bytes);

  grpc_op ops[6] = {{GRPC_OP_SEND_MESSAGE, 0, nullptr, {.send_message = {attempt->request}}},
                    attempt->ReceiveMessage()};
  size_t count = 2;
  if (!std::exchange(attempt->started, true)) {
    ops[count++] = {GRPC_OP_SEND_INITIAL_METADATA, 0, nullptr, {.send_initial_metadata = {}}};
    ops[count++] = {
        GRPC_OP_RECV_INITIAL_METADATA, 0, nullptr, {.recv_initial_metadata = {&attempt->headers}}};
  }
  if (shape != Rpc::Shape::kOneOfASeries) ops[count++] = {GRPC_OP_SEND_CLOSE_FROM_CLIENT};
  if (shape == Rpc::Shape::kUnary) ops[count++] = attempt->ReceiveStatus();
  // Not under the lock, which the channel's thread needs as soon as the answer is there.
  lock.unlock();
  grpc_call_start_batch(attempt->handle, ops, count, attempt.get(), nullptr);
}

std::shared_ptr<Channel::Try> Channel::TakeStream(const Rpc& rpc) {
  if (auto resting = resting_.extract(rpc.method)) return std::move(resting.mapped());
  const Deadline deadline = rpc.shape == Rpc::Shape::kOneOfASeries ? Deadline::max() : rpc.deadline;
  auto attempt = std::make_shared<Try>();
  attempt->link = link_;
  attempt->handle = grpc_channel_create_call(
      link_.get(), nullptr, GRPC_PROPAGATE_DEFAULTS, completions_,
      grpc_slice_from_static_string(rpc.method), nullptr, ToGpr(deadline), nullptr);
  return attempt;
}

// Deadlines mostly grow, so a run of calls wakes the worker once and not once each.
void Channel::SetAlarm(Deadline deadline) {
  if (deadline >= alarm_) return;
  worker_.After(std::chrono::ceil<Milliseconds>(deadline - Clock::now()),
                [this] { CancelOverdue(); });
  alarm_ = deadline;
}

void Channel::CancelOverdue() {
  const std::lock_guard lock(mutex_);
  const Deadline now = Clock::now();
  if (now < alarm_) return;
  alarm_ = Deadline::max();
  Deadline next = Deadline::max();
  for (const auto& [attempt, owner] : tries_) {
    const Rpc& rpc = attempt->call->rpc;
    if (rpc.shape != Rpc::Shape::kOneOfASeries) continue;
    if (now < rpc.deadline) {
      next = std::min(next, rpc.deadline);
    } else if (!std::exchange(attempt->overdue, true)) {
      grpc_call_cancel_with_status(attempt->handle, GRPC_STATUS_DEADLINE_EXCEEDED, "", nullptr);
    }
  }
  SetAlarm(next);
}

void Channel::KeepForNextCall(Try& attempt) {
  grpc_byte_buffer_destroy(std::exchange(attempt.request, nullptr));
  attempt.answered = false;
  std::shared_ptr<Call> call;
  std::shared_ptr<Try> last_owner;
  {
    const std::lock_guard lock(mutex_);
    last_owner = std::move(tries_.extract(&attempt).mapped());
    call = std::move(attempt.call);
    if (stopped_) return idle_.notify_all();
    // A stream that is not kept is cancelled as it goes.
    if (!attempt.overdue && attempt.link == link_) resting_.emplace(call->rpc.method, last_owner);
  }
  call->rpc.on_end({});
}

void Channel::Advance(Try& attempt, bool ok) {
  const bool has_message = ok && attempt.reply != nullptr;
  if (has_message) {
    attempt.answered = true;
    attempt.call->pause = kFirstRetryPause;
    attempt.garbled = !attempt.Deliver();
    grpc_byte_buffer_destroy(std::exchange(attempt.reply, nullptr));
    if (attempt.call->rpc.shape == Rpc::Shape::kOneOfASeries && !attempt.garbled) {
      return KeepForNextCall(attempt);
    }
  }
  if (attempt.ending) return End(attempt);
  if (attempt.garbled) grpc_call_cancel(attempt.handle, nullptr);
  const grpc_op next =
      has_message && !attempt.garbled ? attempt.ReceiveMessage() : attempt.ReceiveStatus();
  grpc_call_start_batch(attempt.handle, &next, 1, &attempt, nullptr);
}

void Channel::End(Try& attempt) {
  const Rpc& rpc = attempt.call->rpc;
  const std::string details = Printable(ViewOf(attempt.details));
  const auto failure = [&](int code, const std::string& what) {
    return Error{code, "xrcmd at " + Quote(socket_) + " " + what};
  };
  std::optional<Status> outcome;
  if (attempt.garbled || (attempt.status == GRPC_STATUS_OK && !attempt.answered)) {
    outcome =
        failure(EPROTO, std::string("gave an answer to ") + rpc.method + " that is unreadable");
  } else if (attempt.status == GRPC_STATUS_OK) {
    outcome = Status();
  } else if (const int code = attempt.Refusal(); code > 0) {
    outcome = Error{code, details};
  } else if (attempt.status == GRPC_STATUS_DEADLINE_EXCEEDED) {
    outcome = failure(ETIMEDOUT, "did not answer in time; see `systemctl status xrcmd`");
  } else if (attempt.status == GRPC_STATUS_UNIMPLEMENTED) {
    outcome = failure(EOPNOTSUPP, std::string("does not serve ") + rpc.method);
  }

  std::shared_ptr<Try> last_owner;
  {
    const std::lock_guard lock(mutex_);
    if (!outcome && link_ == attempt.link) {
      resting_.clear();
      link_.reset();
    }
    last_owner = std::move(tries_.extract(&attempt).mapped());
    if (stopped_) return idle_.notify_all();
  }
  if (outcome) return rpc.on_end(*outcome);
  Retry(attempt.call, "xrcmd at " + Quote(socket_) + " broke off the call: " + details);
}

void Channel::Retry(const std::shared_ptr<Call>& call, const std::string& cause) {
  const auto left = std::chrono::floor<Milliseconds>(call->rpc.deadline - Clock::now());
  if (left <= call->pause) {
    return worker_.After(left, [call, cause] { call->rpc.on_end(Error{ETIMEDOUT, cause}); });
  }
  const Milliseconds pause =
      std::exchange(call->pause, std::min(2 * call->pause, kLongestRetryPause));
  worker_.After(pause, [this, call] { Begin(call); });
}

}  // namespace xrcm::client
