#include "client/lib/rpc/daemon.h"

#include <algorithm>
#include <cstdlib>

#include "base/escape.h"
#include "base/try.h"
#include "client/lib/rpc/conversions.h"
#include "proto/constants.h"
#include "xrcm/v1/admin.pb.h"

#define XRCM_METHOD(name) "/xrcm.v1.Client/" name

namespace xrcm::client {
namespace {

// If a Disconnect were given up, its receive QP would stay for as long as the client. So it
// outlasts any outage.
constexpr std::chrono::hours kDisconnectTimeout{24};
constexpr Milliseconds kResumePause{20};

uint64_t NewRequestId() {
  uint64_t id = 0;
  arc4random_buf(&id, sizeof id);
  return id;
}

// For a request that is the same in every try.
template <typename T>
auto Fixed(const T& request) {
  return [bytes = pb::Encode(request)](bool) { return bytes; };
}

constexpr auto kNoValue = [](const auto&) { return Status(); };

// A result that a callback hands to a waiting caller, who may have given up by then.
template <typename T>
struct Answer {
  void Set(Result<T> value) {
    result = std::move(value);
    ready = true;
  }
  Result<T> Await(Channel& channel, Deadline deadline) {
    if (!channel.Wait(deadline, [this] { return ready.load(); })) {
      return NoAnswerFrom(channel.path());
    }
    return *std::move(result);
  }

  std::optional<Result<T>> result;
  std::atomic<bool> ready = false;
};

// A failure of the whole call is a failure of each item.
template <typename T, typename Reply>
std::vector<Result<T>> ItemsOf(const Status& status, const Reply& reply, size_t count) {
  if (!status) return std::vector<Result<T>>(count, status.error());
  if (reply.results_count != count) {
    return std::vector<Result<T>>(count,
                                  Error{EPROTO, "xrcmd answered for other items than asked"});
  }
  std::vector<Result<T>> items;
  items.reserve(count);
  for (size_t i = 0; i < count; ++i) items.push_back(pb::To(reply.results[i]));
  return items;
}

// Calls a method with an empty request, over a connection of its own.
template <typename Reply>
Status AskAdmin(const char* method, std::string socket, EventLoop& loop, Deadline deadline,
                pb::Decoded<Reply>& reply) {
  // It outlives the channel, and so its callbacks.
  Answer<void> answer;
  Channel channel(std::move(socket), loop);
  XRCM_RETURN_IF_ERROR(channel.Start());
  channel.Send({.method = method,
                .deadline = deadline,
                .request = [](bool) { return std::string(); },
                .on_message = [&reply](std::string_view bytes) { return reply.Parse(bytes); },
                .on_end = [&answer](const Status& status) { answer.Set(status); }});
  return answer.Await(channel, deadline + Daemon::kGrace);
}

}  // namespace

Result<xrcm_node_info> AskForNode(std::string socket, EventLoop& loop, Deadline deadline) {
  pb::Decoded<xrcm_v1_NodeStatus> reply;
  XRCM_RETURN_IF_ERROR(
      AskAdmin("/xrcm.v1.Admin/GetStatus", std::move(socket), loop, deadline, reply));
  xrcm_node_info node = {.size = sizeof(node), .draining = reply->draining};
  pb::Text(reply->node).copy(node.name, sizeof(node.name) - 1);
  return node;
}

Result<std::vector<xrcm_rail>> AskForRails(std::string socket, EventLoop& loop, Deadline deadline) {
  pb::Decoded<xrcm_v1_ListDevicesReply> reply;
  XRCM_RETURN_IF_ERROR(
      AskAdmin("/xrcm.v1.Admin/ListDevices", std::move(socket), loop, deadline, reply));
  std::vector<xrcm_rail> rails;
  for (const xrcm_v1_DeviceInfo& device : std::span(reply->devices, reply->devices_count)) {
    xrcm_rail& rail = rails.emplace_back(xrcm_rail{.size = sizeof(xrcm_rail)});
    pb::Text(device.port.rail).copy(rail.name, sizeof(rail.name) - 1);
    pb::Text(device.port.device).copy(rail.device, sizeof(rail.device) - 1);
    rail.port_num = device.port.port_num;
    if (device.has_error) rail.error = pb::To(device.error).code;
  }
  return rails;
}

// The callbacks of one stream follow each other, so they share this without a lock.
struct Daemon::Subscription {
  std::string first_request;
  Answer<Attached> first_answer;
  Deadline asked_at;
  // It stays set if memory runs out in the middle of a message, whose events are then lost.
  bool within_message = false;
};

template <typename Reply, typename Request, typename Done>
void Daemon::Call(const char* method, Deadline deadline, Request request, Done done,
                  Rpc::Shape shape) {
  auto reply = std::make_shared<pb::Decoded<Reply>>();
  channel_.Send({
      .method = method,
      .shape = shape,
      .deadline = deadline,
      .request = std::move(request),
      .on_message = [reply](std::string_view bytes) { return reply->Parse(bytes); },
      .on_end =
          [this, reply, done = std::move(done)](const Status& status) {
            if (status.code() == ESTALE && !detaching_) listener_.OnClientLost(status.error());
            done(status, **reply);
          },
  });
}

template <typename Reply, typename T, typename Request, typename Read>
Result<T> Daemon::Await(const char* method, Deadline deadline, Request request, Read read) {
  auto answer = std::make_shared<Answer<T>>();
  Call<Reply>(method, deadline, std::move(request),
              [answer, read](const Status& status, const Reply& reply) {
                answer->Set(status ? Result<T>(read(reply)) : Result<T>(status.error()));
              });
  return answer->Await(channel_, deadline + kGrace);
}

Result<Attached> Daemon::Attach(const std::string& domain, const std::string& rail, int oflag,
                                const Launch& launch, Deadline deadline) {
  XRCM_RETURN_IF_ERROR(channel_.Start());
  auto subscription = std::make_shared<Subscription>();
  subscription->first_request = pb::Encode(xrcm_v1_AttachRequest{
      .domain = pb::Borrow(domain),
      .rail = pb::Borrow(rail),
      .create = (oflag & O_CREAT) != 0,
      .exclusive = (oflag & O_EXCL) != 0,
      .request_id = NewRequestId(),
      .has_labels = true,
      .labels = pb::From(launch),
  });
  Subscribe(subscription);
  return subscription->first_answer.Await(channel_, deadline);
}

void Daemon::Subscribe(const std::shared_ptr<Subscription>& subscription) {
  channel_.Send({
      .method = XRCM_METHOD("Attach"),
      .shape = Rpc::Shape::kStreamOfReplies,
      .request =
          [this, subscription](bool) {
            subscription->asked_at = Clock::now();
            if (client_id_ == 0) return subscription->first_request;
            return pb::Encode(xrcm_v1_AttachRequest{.client_id = client_id_});
          },
      .on_message = [this, subscription](
                        std::string_view bytes) { return OnStreamMessage(*subscription, bytes); },
      .on_end = [this, subscription](const Status& status) { OnStreamEnd(subscription, status); },
  });
}

bool Daemon::OnStreamMessage(Subscription& subscription, std::string_view bytes) {
  const bool lost_events = std::exchange(subscription.within_message, true);
  pb::Decoded<xrcm_v1_AttachReply> reply;
  if (!reply.Parse(bytes)) return false;
  if (reply->has_attached) {
    Attached attached = pb::To(reply->attached);
    attached.asked_at = subscription.asked_at;
    attached.events_missed |= lost_events;
    if (attached.client_id == 0) return false;
    if (client_id_.exchange(attached.client_id) == 0) {
      subscription.first_answer.Set(std::move(attached));
    } else {
      listener_.OnResumed(attached);
    }
  }
  if (client_id_ == 0) return false;
  for (const xrcm_v1_Event& event : std::span(reply->events, reply->events_count)) {
    const auto& kind = event.kind;
    switch (event.which_kind) {
      case xrcm_v1_Event_queue_gone_tag:
        listener_.OnQueueGone(pb::Text(kind.queue_gone.node), kind.queue_gone.incarnation);
        break;
      case xrcm_v1_Event_receive_qp_tag:
        listener_.OnReceiveQpEvent(kind.receive_qp.qpn,
                                   static_cast<ibv_event_type>(kind.receive_qp.event_type));
        break;
      case xrcm_v1_Event_connection_lost_tag:
        listener_.OnConnectionEnding(pb::To(kind.connection_lost.id),
                                     pb::To(kind.connection_lost.reason));
        break;
      case xrcm_v1_Event_renew_connection_tag:
        listener_.OnConnectionEnding(pb::To(kind.renew_connection), std::nullopt);
        break;
      case xrcm_v1_Event_port_changed_tag:
        listener_.OnPortChanged(pb::To(kind.port_changed));
        break;
      default:  // From a later daemon.
        break;
    }
  }
  subscription.within_message = false;
  return true;
}

void Daemon::OnStreamEnd(const std::shared_ptr<Subscription>& subscription, const Status& status) {
  if (client_id_ == 0) return subscription->first_answer.Set(status.error());
  // A Detach may still time out and leave the domain open, so the stream resumes even then.
  if (status.code() == ESTALE || status.code() == EPROTO) {
    return listener_.OnClientLost(status.error());
  }
  timers_.After(kResumePause, [this, subscription] { Subscribe(subscription); });
}

Status Daemon::Detach(Deadline deadline) {
  detaching_ = true;
  const auto clear = [](std::atomic<bool>* flag) { *flag = false; };
  const std::unique_ptr<std::atomic<bool>, decltype(clear)> scope(&detaching_, clear);
  const Status status = Await<xrcm_v1_DetachReply, void>(
      XRCM_METHOD("Detach"), deadline, Fixed(xrcm_v1_DetachRequest{client_id_}), kNoValue);
  return status.code() == ESTALE ? Status() : status;
}

Result<uint32_t> Daemon::CreateReceiveQp(Deadline deadline) {
  return Await<xrcm_v1_CreateReceiveQpReply, uint32_t>(
      XRCM_METHOD("CreateReceiveQp"), deadline,
      Fixed(xrcm_v1_CreateReceiveQpRequest{client_id_, NewRequestId()}),
      [](const auto& reply) { return reply.qpn; });
}

Status Daemon::ModifyReceiveQp(uint32_t qpn, const ibv_qp_attr& attr, int mask, Deadline deadline) {
  const xrcm_v1_ModifyReceiveQpRequest request{.client_id = client_id_,
                                               .qpn = qpn,
                                               .has_attributes = true,
                                               .attributes = pb::From(attr),
                                               .mask = static_cast<uint32_t>(mask)};
  const auto encode = [request](bool repeated) {
    xrcm_v1_ModifyReceiveQpRequest this_try = request;
    this_try.repeated = repeated;
    return pb::Encode(this_try);
  };
  return Await<xrcm_v1_ModifyReceiveQpReply, void>(XRCM_METHOD("ModifyReceiveQp"), deadline, encode,
                                                   kNoValue);
}

Result<ibv_qp_attr> Daemon::QueryReceiveQp(uint32_t qpn, Deadline deadline) {
  return Await<xrcm_v1_QueryReceiveQpReply, ibv_qp_attr>(
      XRCM_METHOD("QueryReceiveQp"), deadline,
      Fixed(xrcm_v1_QueryReceiveQpRequest{client_id_, qpn}),
      [](const auto& reply) { return pb::To(reply.attributes); });
}

Status Daemon::RegisterReceiveQp(uint32_t qpn, Deadline deadline) {
  return Await<xrcm_v1_RegisterReceiveQpReply, void>(
      XRCM_METHOD("RegisterReceiveQp"), deadline,
      Fixed(xrcm_v1_RegisterReceiveQpRequest{client_id_, qpn}), kNoValue);
}

Status Daemon::UnregisterReceiveQp(uint32_t qpn, Deadline deadline) {
  return Await<xrcm_v1_UnregisterReceiveQpReply, void>(
      XRCM_METHOD("UnregisterReceiveQp"), deadline,
      Fixed(xrcm_v1_UnregisterReceiveQpRequest{client_id_, qpn, NewRequestId()}), kNoValue);
}

Result<Reservation> Daemon::ReserveQueue(uint32_t srqn, Deadline deadline) {
  return Await<xrcm_v1_ReserveQueueReply, Reservation>(
      XRCM_METHOD("ReserveQueue"), deadline,
      Fixed(xrcm_v1_ReserveQueueRequest{client_id_, srqn, NewRequestId()}), [](const auto& reply) {
        return Reservation{reply.incarnation,
                           {reply.quarantined, reply.quarantined + reply.quarantined_count}};
      });
}

Result<QueueKey> Daemon::PublishQueue(uint64_t incarnation, QueueKey key, std::string data,
                                      Deadline deadline) {
  const bool assign = key.rank == XRCM_ANY_RANK;
  xrcm_v1_PublishQueueRequest request{.client_id = client_id_,
                                      .incarnation = incarnation,
                                      .has_key = true,
                                      .key = {assign ? 0 : key.rank, key.index},
                                      .assign_rank = assign};
  request.data.size = static_cast<pb_size_t>(
      data.copy(reinterpret_cast<char*>(request.data.bytes), sizeof request.data.bytes));
  return Await<xrcm_v1_PublishQueueReply, QueueKey>(
      XRCM_METHOD("PublishQueue"), deadline, Fixed(request),
      [](const auto& reply) { return QueueKey{reply.key.rank, reply.key.index}; });
}

Status Daemon::WithdrawQueue(uint64_t incarnation, Deadline deadline) {
  return Await<xrcm_v1_WithdrawQueueReply, void>(
      XRCM_METHOD("WithdrawQueue"), deadline,
      Fixed(xrcm_v1_WithdrawQueueRequest{client_id_, incarnation}), kNoValue);
}

void Daemon::WithdrawQueueEventually(uint64_t incarnation) {
  Call<xrcm_v1_WithdrawQueueReply>(XRCM_METHOD("WithdrawQueue"), Clock::now() + kDisconnectTimeout,
                                   Fixed(xrcm_v1_WithdrawQueueRequest{client_id_, incarnation}),
                                   [](const Status&, const auto&) {});
}

void Daemon::Resolve(std::vector<QueueName> names, bool must_exist, Timeouts timeouts,
                     Batch<ResolvedQueue> done) {
  const size_t count = names.size();
  auto encode = [this, names = std::move(names), must_exist, timeouts](bool) {
    std::vector<xrcm_v1_Destination> items;
    items.reserve(names.size());
    for (const QueueName& name : names) items.push_back(pb::From(name));
    return pb::Encode(
        xrcm_v1_ResolveRequest{.client_id = client_id_,
                               .destinations_count = static_cast<pb_size_t>(items.size()),
                               .destinations = items.data(),
                               .has_patience = true,
                               .patience = pb::From(timeouts),
                               .must_exist = must_exist});
  };
  Call<xrcm_v1_ResolveReply>(
      XRCM_METHOD("ResolveEach"), timeouts.deadline + kGrace, std::move(encode),
      [count, done = std::move(done)](const Status& status, const auto& reply) {
        done(ItemsOf<ResolvedQueue>(status, reply, count));
      },
      Rpc::Shape::kUnaryOnReusedStream);
}

void Daemon::Connect(std::vector<ConnectionRequest> requests, Timeouts timeouts,
                     Batch<Grant> done) {
  const size_t count = requests.size();
  auto encode = [this, requests = std::move(requests), timeouts](bool) {
    std::vector<xrcm_v1_ConnectionRequest> items;
    items.reserve(requests.size());
    for (const ConnectionRequest& request : requests) {
      items.push_back({true, pb::From(request.id), Value(request.send_qpn), request.repair});
    }
    return pb::Encode(
        xrcm_v1_ConnectRequest{.client_id = client_id_,
                               .connections_count = static_cast<pb_size_t>(items.size()),
                               .connections = items.data(),
                               .has_patience = true,
                               .patience = pb::From(timeouts)});
  };
  Call<xrcm_v1_ConnectReply>(
      XRCM_METHOD("ConnectEach"), timeouts.deadline + kGrace, std::move(encode),
      [count, done = std::move(done)](const Status& status, const auto& reply) {
        done(ItemsOf<Grant>(status, reply, count));
      },
      Rpc::Shape::kUnaryOnReusedStream);
}

void Daemon::Disconnect(std::span<const ConnectionId> ids) {
  while (!ids.empty()) {
    std::vector<xrcm_v1_ConnectionId> items;
    for (const ConnectionId& id : ids.first(std::min<size_t>(ids.size(), protocol::kMaxBatch))) {
      items.push_back(pb::From(id));
    }
    ids = ids.subspan(items.size());
    const xrcm_v1_DisconnectRequest request{client_id_, static_cast<pb_size_t>(items.size()),
                                            items.data()};
    Call<xrcm_v1_DisconnectReply>(XRCM_METHOD("Disconnect"), Clock::now() + kDisconnectTimeout,
                                  Fixed(request), [](const Status&, const auto&) {});
  }
}

void Daemon::CheckQueue(QueueName name, uint64_t incarnation, Deadline deadline,
                        std::function<void(bool)> done) {
  auto encode = [this, name = std::move(name), incarnation, deadline](bool) {
    return pb::Encode(
        xrcm_v1_CheckQueueRequest{.client_id = client_id_,
                                  .has_destination = true,
                                  .destination = pb::From(name),
                                  .incarnation = incarnation,
                                  .timeout_ms = pb::From(Timeouts{deadline}).timeout_ms});
  };
  Call<xrcm_v1_CheckQueueReply>(XRCM_METHOD("CheckQueue"), deadline + kGrace, std::move(encode),
                                [done = std::move(done)](const Status& status, const auto& reply) {
                                  done(status.ok() && reply.gone);
                                });
}

}  // namespace xrcm::client
