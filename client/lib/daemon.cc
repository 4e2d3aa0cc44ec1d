#include "client/lib/daemon.h"

#include <algorithm>
#include <cstdlib>

#include "base/escape.h"
#include "base/try.h"
#include "client/lib/wire.h"
#include "proto/constants.h"

#define XRCM_METHOD(name) "/xrcm.v1.Client/" name

namespace xrcm::client {
namespace {

// Without its Disconnect a receive QP would stay for as long as the client, so that outwaits any
// outage.
constexpr std::chrono::hours kDisconnectPatience{24};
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

Error NoAnswer(const std::string& socket) {
  return {ETIMEDOUT,
          "xrcmd at " + Quote(socket) + " did not answer in time; see `systemctl status xrcmd`"};
}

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
  for (size_t i = 0; i < count; ++i) items.push_back(wire::To(reply.results[i]));
  return items;
}

}  // namespace

// The callbacks of one stream follow each other, so they share this without a lock.
struct Daemon::Subscription {
  std::string first_request;
  std::promise<Result<Attached>> first_answer;
  Deadline asked_at;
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
  auto answer = std::make_shared<std::promise<Result<T>>>();
  std::future<Result<T>> future = answer->get_future();
  Call<Reply>(method, deadline, std::move(request),
              [answer, read](const Status& status, const Reply& reply) {
                answer->set_value(status ? Result<T>(read(reply)) : Result<T>(status.error()));
              });
  if (future.wait_until(deadline + kGrace) != std::future_status::ready) return NoAnswer(socket());
  return future.get();
}

Result<Attached> Daemon::Attach(const std::string& domain, const std::string& rail, int oflag,
                                Deadline deadline) {
  XRCM_RETURN_IF_ERROR(channel_.Start());
  auto subscription = std::make_shared<Subscription>();
  subscription->first_request = wire::Encode(xrcm_v1_AttachRequest{
      .domain = wire::Borrow(domain),
      .rail = wire::Borrow(rail),
      .create = (oflag & O_CREAT) != 0,
      .exclusive = (oflag & O_EXCL) != 0,
      .request_id = NewRequestId(),
  });
  std::future<Result<Attached>> future = subscription->first_answer.get_future();
  Subscribe(subscription);
  if (future.wait_until(deadline) != std::future_status::ready) return NoAnswer(socket());
  return future.get();
}

void Daemon::Subscribe(const std::shared_ptr<Subscription>& subscription) {
  channel_.Send({
      .method = XRCM_METHOD("Attach"),
      .shape = Rpc::Shape::kStreamOfReplies,
      .request =
          [this, subscription](bool) {
            subscription->asked_at = Clock::now();
            if (client_id_ == 0) return subscription->first_request;
            return wire::Encode(xrcm_v1_AttachRequest{.client_id = client_id_});
          },
      .on_message = [this, subscription](
                        std::string_view bytes) { return OnStreamMessage(*subscription, bytes); },
      .on_end = [this, subscription](const Status& status) { OnStreamEnd(subscription, status); },
  });
}

bool Daemon::OnStreamMessage(Subscription& subscription, std::string_view bytes) {
  wire::Decoded<xrcm_v1_AttachReply> reply;
  if (!reply.Parse(bytes)) return false;
  if (reply->has_attached) {
    Attached attached = wire::To(reply->attached);
    attached.asked_at = subscription.asked_at;
    if (attached.client_id == 0) return false;
    if (client_id_.exchange(attached.client_id) == 0) {
      subscription.first_answer.set_value(std::move(attached));
    } else {
      listener_.OnResumed(attached);
    }
  }
  if (client_id_ == 0) return false;
  for (const xrcm_v1_Event& event : std::span(reply->events, reply->events_count)) {
    const auto& kind = event.kind;
    switch (event.which_kind) {
      case xrcm_v1_Event_queue_gone_tag:
        listener_.OnQueueGone(wire::Text(kind.queue_gone.node), kind.queue_gone.incarnation);
        break;
      case xrcm_v1_Event_receive_qp_tag:
        listener_.OnReceiveQpEvent(kind.receive_qp.qpn,
                                   static_cast<ibv_event_type>(kind.receive_qp.event_type));
        break;
      case xrcm_v1_Event_connection_lost_tag:
        listener_.OnConnectionEnding(wire::To(kind.connection_lost.id),
                                     wire::To(kind.connection_lost.reason));
        break;
      case xrcm_v1_Event_renew_connection_tag:
        listener_.OnConnectionEnding(wire::To(kind.renew_connection), std::nullopt);
        break;
      case xrcm_v1_Event_port_changed_tag:
        listener_.OnPortChanged(wire::To(kind.port_changed));
        break;
      default:  // From a later daemon.
        break;
    }
  }
  return true;
}

void Daemon::OnStreamEnd(const std::shared_ptr<Subscription>& subscription, const Status& status) {
  if (client_id_ == 0) return subscription->first_answer.set_value(status.error());
  // A Detach may still time out and leave the domain open, so the stream resumes even then.
  if (status.code() == ESTALE || status.code() == EPROTO) {
    return listener_.OnClientLost(status.error());
  }
  worker_.After(kResumePause, [this, subscription] { Subscribe(subscription); });
}

Status Daemon::Detach(Deadline deadline) {
  detaching_ = true;
  const Status status = Await<xrcm_v1_DetachReply, void>(
      XRCM_METHOD("Detach"), deadline, Fixed(xrcm_v1_DetachRequest{client_id_}), kNoValue);
  detaching_ = false;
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
                                               .attributes = wire::From(attr),
                                               .mask = static_cast<uint32_t>(mask)};
  const auto encode = [request](bool repeated) {
    xrcm_v1_ModifyReceiveQpRequest this_try = request;
    this_try.repeated = repeated;
    return wire::Encode(this_try);
  };
  return Await<xrcm_v1_ModifyReceiveQpReply, void>(XRCM_METHOD("ModifyReceiveQp"), deadline, encode,
                                                   kNoValue);
}

Result<ibv_qp_attr> Daemon::QueryReceiveQp(uint32_t qpn, Deadline deadline) {
  return Await<xrcm_v1_QueryReceiveQpReply, ibv_qp_attr>(
      XRCM_METHOD("QueryReceiveQp"), deadline,
      Fixed(xrcm_v1_QueryReceiveQpRequest{client_id_, qpn}),
      [](const auto& reply) { return wire::To(reply.attributes); });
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

void Daemon::Resolve(std::vector<QueueName> names, bool must_exist, Patience patience,
                     Batch<ResolvedQueue> done) {
  const size_t count = names.size();
  auto encode = [this, names = std::move(names), must_exist, patience](bool) {
    std::vector<xrcm_v1_Destination> items;
    items.reserve(names.size());
    for (const QueueName& name : names) items.push_back(wire::From(name));
    return wire::Encode(
        xrcm_v1_ResolveRequest{.client_id = client_id_,
                               .destinations_count = static_cast<pb_size_t>(items.size()),
                               .destinations = items.data(),
                               .has_patience = true,
                               .patience = wire::From(patience),
                               .must_exist = must_exist});
  };
  Call<xrcm_v1_ResolveReply>(
      XRCM_METHOD("ResolveEach"), patience.deadline + kGrace, std::move(encode),
      [count, done = std::move(done)](const Status& status, const auto& reply) {
        done(ItemsOf<ResolvedQueue>(status, reply, count));
      },
      Rpc::Shape::kOneOfASeries);
}

void Daemon::Connect(std::vector<ConnectionRequest> requests, Patience patience,
                     Batch<Grant> done) {
  const size_t count = requests.size();
  auto encode = [this, requests = std::move(requests), patience](bool) {
    std::vector<xrcm_v1_ConnectionRequest> items;
    items.reserve(requests.size());
    for (const ConnectionRequest& request : requests) {
      items.push_back({true, wire::From(request.id), Value(request.send_qpn), request.repair});
    }
    return wire::Encode(
        xrcm_v1_ConnectRequest{.client_id = client_id_,
                               .connections_count = static_cast<pb_size_t>(items.size()),
                               .connections = items.data(),
                               .has_patience = true,
                               .patience = wire::From(patience)});
  };
  Call<xrcm_v1_ConnectReply>(
      XRCM_METHOD("ConnectEach"), patience.deadline + kGrace, std::move(encode),
      [count, done = std::move(done)](const Status& status, const auto& reply) {
        done(ItemsOf<Grant>(status, reply, count));
      },
      Rpc::Shape::kOneOfASeries);
}

void Daemon::Disconnect(std::span<const ConnectionId> ids) {
  while (!ids.empty()) {
    std::vector<xrcm_v1_ConnectionId> items;
    for (const ConnectionId& id : ids.first(std::min<size_t>(ids.size(), protocol::kMaxBatch))) {
      items.push_back(wire::From(id));
    }
    ids = ids.subspan(items.size());
    const xrcm_v1_DisconnectRequest request{client_id_, static_cast<pb_size_t>(items.size()),
                                            items.data()};
    Call<xrcm_v1_DisconnectReply>(XRCM_METHOD("Disconnect"), Clock::now() + kDisconnectPatience,
                                  Fixed(request), [](const Status&, const auto&) {});
  }
}

void Daemon::CheckQueue(QueueName name, uint64_t incarnation, Deadline deadline,
                        std::function<void(bool)> done) {
  auto encode = [this, name = std::move(name), incarnation, deadline](bool) {
    return wire::Encode(
        xrcm_v1_CheckQueueRequest{.client_id = client_id_,
                                  .has_destination = true,
                                  .destination = wire::From(name),
                                  .incarnation = incarnation,
                                  .timeout_ms = wire::From(Patience{deadline}).timeout_ms});
  };
  Call<xrcm_v1_CheckQueueReply>(XRCM_METHOD("CheckQueue"), deadline + kGrace, std::move(encode),
                                [done = std::move(done)](const Status& status, const auto& reply) {
                                  done(status.ok() && reply.gone);
                                });
}

}  // namespace xrcm::client
