#include "client/lib/rpc/daemon.h"

#include <algorithm>
#include <cstdlib>

#include "base/escape.h"
#include "base/try.h"
#include "client/lib/rpc/conversions.h"
#include "proto/constants.h"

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
  return [bytes = wire::Encode(request)](bool) { return bytes; };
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
  if (reply.n_results != count) {
    return std::vector<Result<T>>(count,
                                  Error{EPROTO, "xrcmd answered for other items than asked"});
  }
  std::vector<Result<T>> items;
  items.reserve(count);
  for (size_t i = 0; i < count; ++i) items.push_back(pb::To(*reply.results[i]));
  return items;
}

// Calls a method with an empty request, over a connection of its own.
template <typename Reply>
Status AskAdmin(const char* method, std::string socket, EventLoop& loop, Deadline deadline,
                wire::Decoded<Reply>& reply) {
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
  wire::Decoded<wire::NodeStatus> reply;
  XRCM_RETURN_IF_ERROR(
      AskAdmin("/xrcm.v1.Admin/GetStatus", std::move(socket), loop, deadline, reply));
  xrcm_node_info node = {.size = sizeof(node), .draining = reply->draining != 0};
  wire::Text(reply->node).copy(node.name, sizeof(node.name) - 1);
  return node;
}

Result<std::vector<xrcm_rail>> AskForRails(std::string socket, EventLoop& loop, Deadline deadline) {
  wire::Decoded<wire::ListDevicesReply> reply;
  XRCM_RETURN_IF_ERROR(
      AskAdmin("/xrcm.v1.Admin/ListDevices", std::move(socket), loop, deadline, reply));
  std::vector<xrcm_rail> rails;
  for (const wire::DeviceInfo* device : std::span(reply->devices, reply->n_devices)) {
    const wire::Port& port = wire::OrEmpty(device->port);
    xrcm_rail& rail = rails.emplace_back(xrcm_rail{.size = sizeof(xrcm_rail)});
    wire::Text(port.rail).copy(rail.name, sizeof(rail.name) - 1);
    wire::Text(port.device).copy(rail.device, sizeof(rail.device) - 1);
    rail.port_num = port.port_num;
    rail.error = wire::OrEmpty(device->error).code;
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
  auto reply = std::make_shared<wire::Decoded<Reply>>();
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
                                const Launch& launch, uint32_t expected_connections,
                                Deadline deadline) {
  XRCM_RETURN_IF_ERROR(channel_.Start());
  auto subscription = std::make_shared<Subscription>();
  wire::Parts parts;
  subscription->first_request = wire::Encode(wire::AttachRequest{
      .domain = wire::Borrow(domain),
      .rail = wire::Borrow(rail),
      .create = (oflag & O_CREAT) != 0,
      .exclusive = (oflag & O_EXCL) != 0,
      .request_id = NewRequestId(),
      .labels = parts.Add(pb::From(launch)),
      .batch_gone_queues = true,
      .expected_connections = expected_connections,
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
            return wire::Encode(
                wire::AttachRequest{.client_id = client_id_, .batch_gone_queues = true});
          },
      .on_message = [this, subscription](
                        std::string_view bytes) { return OnStreamMessage(*subscription, bytes); },
      .on_end = [this, subscription](const Status& status) { OnStreamEnd(subscription, status); },
  });
}

bool Daemon::OnStreamMessage(Subscription& subscription, std::string_view bytes) {
  const bool lost_events = std::exchange(subscription.within_message, true);
  wire::Decoded<wire::AttachReply> reply;
  if (!reply.Parse(bytes)) return false;
  if (reply->attached != nullptr) {
    Attached attached = pb::To(*reply->attached);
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
  for (const wire::Event* event : std::span(reply->events, reply->n_events)) {
    switch (event->kind_case) {
      case XRCM__V1__EVENT__KIND_QUEUE_GONE:
        listener_.OnQueueGone(wire::Text(event->queue_gone->node), event->queue_gone->incarnation);
        break;
      case XRCM__V1__EVENT__KIND_QUEUES_GONE:
        for (const auto* on : std::span(event->queues_gone->nodes, event->queues_gone->n_nodes)) {
          const std::string node = wire::Text(on->node);
          for (const uint64_t incarnation : std::span(on->incarnations, on->n_incarnations)) {
            listener_.OnQueueGone(node, incarnation);
          }
        }
        break;
      case XRCM__V1__EVENT__KIND_EVICT_CONNECTION:
        listener_.OnEvictionAsked({pb::To(wire::OrEmpty(event->evict_connection->id)),
                                   std::chrono::microseconds(event->evict_connection->idle_us)});
        break;
      case XRCM__V1__EVENT__KIND_YIELD_ATTEMPT:
        listener_.OnYieldAsked(pb::To(*event->yield_attempt));
        break;
      case XRCM__V1__EVENT__KIND_SPARES_ENDED:
        listener_.OnSparesEnded();
        break;
      case XRCM__V1__EVENT__KIND_RECEIVE_QP:
        listener_.OnReceiveQpEvent(event->receive_qp->qpn,
                                   static_cast<ibv_event_type>(event->receive_qp->event_type));
        break;
      case XRCM__V1__EVENT__KIND_CONNECTION_LOST:
        listener_.OnConnectionEnding(pb::To(wire::OrEmpty(event->connection_lost->id)),
                                     pb::To(wire::OrEmpty(event->connection_lost->reason)));
        break;
      case XRCM__V1__EVENT__KIND_RENEW_CONNECTION:
        listener_.OnConnectionEnding(pb::To(*event->renew_connection), std::nullopt);
        break;
      case XRCM__V1__EVENT__KIND_PORT_CHANGED:
        listener_.OnPortChanged(pb::To(*event->port_changed));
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
  const Status status =
      Await<wire::DetachReply, void>(XRCM_METHOD("Detach"), deadline,
                                     Fixed(wire::DetachRequest{.client_id = client_id_}), kNoValue);
  return status.code() == ESTALE ? Status() : status;
}

Result<uint32_t> Daemon::CreateReceiveQp(Deadline deadline) {
  return Await<wire::CreateReceiveQpReply, uint32_t>(
      XRCM_METHOD("CreateReceiveQp"), deadline,
      Fixed(wire::CreateReceiveQpRequest{.client_id = client_id_, .request_id = NewRequestId()}),
      [](const auto& reply) { return reply.qpn; });
}

Status Daemon::ModifyReceiveQp(uint32_t qpn, const ibv_qp_attr& attr, int mask, Deadline deadline) {
  const auto encode = [this, qpn, attr, mask](bool repeated) {
    wire::Parts parts;
    return wire::Encode(wire::ModifyReceiveQpRequest{.client_id = client_id_,
                                                     .qpn = qpn,
                                                     .attributes = parts.Add(pb::From(attr, parts)),
                                                     .mask = static_cast<uint32_t>(mask),
                                                     .repeated = repeated});
  };
  return Await<wire::ModifyReceiveQpReply, void>(XRCM_METHOD("ModifyReceiveQp"), deadline, encode,
                                                 kNoValue);
}

Result<ibv_qp_attr> Daemon::QueryReceiveQp(uint32_t qpn, Deadline deadline) {
  return Await<wire::QueryReceiveQpReply, ibv_qp_attr>(
      XRCM_METHOD("QueryReceiveQp"), deadline,
      Fixed(wire::QueryReceiveQpRequest{.client_id = client_id_, .qpn = qpn}),
      [](const auto& reply) { return pb::To(wire::OrEmpty(reply.attributes)); });
}

Status Daemon::RegisterReceiveQp(uint32_t qpn, Deadline deadline) {
  return Await<wire::RegisterReceiveQpReply, void>(
      XRCM_METHOD("RegisterReceiveQp"), deadline,
      Fixed(wire::RegisterReceiveQpRequest{.client_id = client_id_, .qpn = qpn}), kNoValue);
}

Status Daemon::UnregisterReceiveQp(uint32_t qpn, Deadline deadline) {
  return Await<wire::UnregisterReceiveQpReply, void>(
      XRCM_METHOD("UnregisterReceiveQp"), deadline,
      Fixed(wire::UnregisterReceiveQpRequest{
          .client_id = client_id_, .qpn = qpn, .request_id = NewRequestId()}),
      kNoValue);
}

Result<Reservation> Daemon::ReserveQueue(uint32_t srqn, Deadline deadline) {
  return Await<wire::ReserveQueueReply, Reservation>(
      XRCM_METHOD("ReserveQueue"), deadline,
      Fixed(wire::ReserveQueueRequest{
          .client_id = client_id_, .srqn = srqn, .request_id = NewRequestId()}),
      [](const auto& reply) {
        return Reservation{reply.incarnation,
                           {reply.quarantined, reply.quarantined + reply.n_quarantined}};
      });
}

Result<QueueKey> Daemon::PublishQueue(uint64_t incarnation, QueueKey key, std::string data,
                                      Deadline deadline) {
  const bool assign = key.rank == XRCM_ANY_RANK;
  wire::Parts parts;
  const wire::PublishQueueRequest request{
      .client_id = client_id_,
      .incarnation = incarnation,
      .key = parts.Add(wire::QueueKey{.rank = assign ? 0 : key.rank, .index = key.index}),
      .assign_rank = assign,
      .data = wire::BorrowBytes(data.data(), data.size())};
  return Await<wire::PublishQueueReply, QueueKey>(
      XRCM_METHOD("PublishQueue"), deadline, Fixed(request), [](const auto& reply) {
        const wire::QueueKey& given = wire::OrEmpty(reply.key);
        return QueueKey{given.rank, given.index};
      });
}

Status Daemon::WithdrawQueue(uint64_t incarnation, Deadline deadline) {
  return Await<wire::WithdrawQueueReply, void>(
      XRCM_METHOD("WithdrawQueue"), deadline,
      Fixed(wire::WithdrawQueueRequest{.client_id = client_id_, .incarnation = incarnation}),
      kNoValue);
}

void Daemon::WithdrawQueueEventually(uint64_t incarnation) {
  Call<wire::WithdrawQueueReply>(
      XRCM_METHOD("WithdrawQueue"), Clock::now() + kDisconnectTimeout,
      Fixed(wire::WithdrawQueueRequest{.client_id = client_id_, .incarnation = incarnation}),
      [](const Status&, const auto&) {});
}

void Daemon::Resolve(std::vector<QueueName> names, ResolveManner manner, Timeouts timeouts,
                     Batch<ResolvedQueue> done) {
  const size_t count = names.size();
  auto encode = [this, names = std::move(names), manner, timeouts](bool) {
    wire::Parts parts;
    const auto convert = [&parts](const QueueName& name) { return pb::From(name, parts); };
    return wire::Encode(wire::ResolveRequest{.client_id = client_id_,
                                             .n_destinations = names.size(),
                                             .destinations = parts.AddEach(names, convert),
                                             .patience = parts.Add(pb::From(timeouts)),
                                             .must_exist = manner.must_exist,
                                             .list_neighbours = manner.list_neighbours});
  };
  Call<wire::ResolveReply>(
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
    wire::Parts parts;
    const auto convert = [&parts](const ConnectionRequest& request) {
      return wire::ConnectionRequest{.id = parts.Add(pb::From(request.id)),
                                     .send_qpn = Value(request.send_qpn),
                                     .repair = request.repair,
                                     .evictable = true};
    };
    return wire::Encode(wire::ConnectRequest{.client_id = client_id_,
                                             .n_connections = requests.size(),
                                             .connections = parts.AddEach(requests, convert),
                                             .patience = parts.Add(pb::From(timeouts))});
  };
  Call<wire::ConnectReply>(
      XRCM_METHOD("ConnectEach"), timeouts.deadline + kGrace, std::move(encode),
      [count, done = std::move(done)](const Status& status, const auto& reply) {
        done(ItemsOf<Grant>(status, reply, count));
      },
      Rpc::Shape::kUnaryOnReusedStream);
}

void Daemon::Disconnect(std::span<const ConnectionId> ids, bool evicted) {
  while (!ids.empty()) {
    const auto batch = ids.first(std::min<size_t>(ids.size(), protocol::kMaxBatch));
    ids = ids.subspan(batch.size());
    wire::Parts parts;
    const wire::DisconnectRequest request{
        .client_id = client_id_,
        .n_connections = batch.size(),
        .connections = parts.AddEach(batch, [](const ConnectionId& id) { return pb::From(id); }),
        .evicted = evicted};
    Call<wire::DisconnectReply>(XRCM_METHOD("Disconnect"), Clock::now() + kDisconnectTimeout,
                                Fixed(request), [](const Status&, const auto&) {});
  }
}

void Daemon::KeepConnection(const IdleConnection& connection) {
  wire::Parts parts;
  wire::IdleConnection* kept =
      parts.Add(wire::IdleConnection{.id = parts.Add(pb::From(connection.id)),
                                     .idle_us = static_cast<uint64_t>(connection.idle.count())});
  Call<wire::DisconnectReply>(
      XRCM_METHOD("Disconnect"), Clock::now() + kGrace,
      Fixed(wire::DisconnectRequest{.client_id = client_id_, .n_kept = 1, .kept = &kept}),
      [](const Status&, const auto&) {});
}

void Daemon::AwaitQp(bool refused, Deadline deadline,
                     std::function<void(const Result<bool>&)> done) {
  auto encode = [this, refused, deadline](bool) {
    return wire::Encode(wire::AwaitQpRequest{.client_id = client_id_,
                                             .timeout_ms = pb::From(Timeouts{deadline}).timeout_ms,
                                             .refused = refused});
  };
  Call<wire::AwaitQpReply>(XRCM_METHOD("AwaitQp"), deadline + kGrace, std::move(encode),
                           [done = std::move(done)](const Status& status, const auto& reply) {
                             done(status ? Result<bool>(reply.waited != 0) : status.error());
                           });
}

void Daemon::CheckQueue(QueueName name, uint64_t incarnation, Deadline deadline,
                        std::function<void(bool)> done) {
  auto encode = [this, name = std::move(name), incarnation, deadline](bool) {
    wire::Parts parts;
    return wire::Encode(
        wire::CheckQueueRequest{.client_id = client_id_,
                                .destination = parts.Add(pb::From(name, parts)),
                                .incarnation = incarnation,
                                .timeout_ms = pb::From(Timeouts{deadline}).timeout_ms});
  };
  Call<wire::CheckQueueReply>(XRCM_METHOD("CheckQueue"), deadline + kGrace, std::move(encode),
                              [done = std::move(done)](const Status& status, const auto& reply) {
                                done(status.ok() && reply.gone != 0);
                              });
}

}  // namespace xrcm::client
