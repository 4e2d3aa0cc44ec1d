// The C functions, but for those in data_path.cc and counter_calls.cc.
#include <string>

#include "base/try.h"
#include "client/lib/boundary.h"
#include "client/lib/domain.h"
#include "client/lib/endpoint/endpoint.h"
#include "client/lib/names.h"
#include "client/lib/queue.h"
#include "client/lib/rails.h"
#include "proto/constants.h"
#include "xrcm/xrcm.h"

using xrcm::Error;
using xrcm::Result;
using xrcm::Status;
using namespace xrcm::client;

namespace {

static_assert(XRCM_NAME_MAX == xrcm::protocol::kMaxNameBytes);
static_assert(XRCM_DATA_MAX == xrcm::protocol::kMaxQueueDataBytes);

Domain& Of(xrcm_domain* handle) { return *static_cast<Domain*>(handle); }
Queue& Of(xrcm_queue* handle) { return *static_cast<Queue*>(handle); }
Endpoint& Of(xrcm_endpoint* handle) { return *static_cast<Endpoint*>(handle); }
Destination& Of(xrcm_destination* handle) { return *static_cast<Destination*>(handle); }

template <typename Handle>
bool Usable(const Handle* handle) {
  return handle != nullptr && !IsInherited(handle);
}

bool RanOutOfMemory(xrcm_destination* handle) {
  return Of(handle).connection->endpoint().mailbox().out_of_memory();
}

// An array may be null if it is empty.
const void* OrEmpty(const void* array, size_t count) { return count == 0 ? "" : array; }

template <typename T, typename Handle>
Status HandOver(Result<std::unique_ptr<T>> made, Handle** out) {
  if (!made) return made.error();
  *out = made->release();
  return {};
}

// Runs a call of the daemon, unless the domain is lost.
template <typename Body, typename... Pointers>
int AskDaemon(const char* function, xrcm_domain* domain, Body body, const Pointers*... required) {
  const auto checked = [&]() -> Status {
    XRCM_RETURN_IF_ERROR(Of(domain).Alive());
    return body(Of(domain).daemon(), Of(domain).DeadlineIn());
  };
  return Enter(function, checked, domain, required...);
}

template <typename Get, typename Handle>
int DescriptorOf(const char* function, Get get, const Handle* handle) {
  int fd = -1;
  const auto body = [&]() -> Status {
    XRCM_ASSIGN_OR_RETURN(fd, get());
    return {};
  };
  Enter(function, body, handle);
  return fd;
}

}  // namespace

const char* xrcm_version(void) { return xrcm::protocol::kRelease; }
const char* xrcm_last_error(void) { return LastReport(); }
int xrcm_forked(void) { return IsForkedChild(); }

// Domains.

int xrcm_default_domain(char* name, size_t size) {
  const auto body = [&]() -> Status {
    XRCM_ASSIGN_OR_RETURN(const std::string found, DefaultDomainName());
    if (found.size() >= size) {
      return Error{ENAMETOOLONG, "the launch's name has " + std::to_string(found.size()) +
                                     " bytes, too many for a buffer of " + std::to_string(size)};
    }
    std::memcpy(name, found.c_str(), found.size() + 1);
    return {};
  };
  return Enter(__func__, body, name);
}

int xrcm_list_rails(const xrcm_options* options, xrcm_rail* rails, size_t capacity, size_t* count) {
  const auto body = [&]() -> Status {
    XRCM_ASSIGN_OR_RETURN(const xrcm_options chosen, ReadStruct(options));
    const size_t stride = capacity != 0 ? rails->size : sizeof(xrcm_rail);
    XRCM_RETURN_IF_ERROR(CheckStructSize(stride));
    XRCM_ASSIGN_OR_RETURN(const std::vector<xrcm_rail> found, ListRails(chosen));
    for (size_t i = 0; i < std::min(capacity, found.size()); ++i) {
      auto* const out = reinterpret_cast<xrcm_rail*>(reinterpret_cast<char*>(rails) + i * stride);
      out->size = stride;
      XRCM_RETURN_IF_ERROR(WriteStruct(found[i], out));
    }
    *count = found.size();
    return {};
  };
  return Enter(__func__, body, OrEmpty(rails, capacity), count);
}

int xrcm_query_node(const xrcm_options* options, xrcm_node_info* node) {
  const auto body = [&]() -> Status {
    XRCM_ASSIGN_OR_RETURN(const xrcm_options chosen, ReadStruct(options));
    XRCM_ASSIGN_OR_RETURN(const xrcm_node_info found, QueryNode(chosen));
    return WriteStruct(found, node);
  };
  return Enter(__func__, body, node);
}

int xrcm_open_domain(const char* name, int oflag, const xrcm_options* options, xrcm_domain** out) {
  const auto body = [&]() -> Status {
    XRCM_ASSIGN_OR_RETURN(const xrcm_options chosen, ReadStruct(options));
    return HandOver(Domain::Open(name, oflag, chosen), out);
  };
  return Enter(__func__, body, name, out);
}

int xrcm_close_domain(xrcm_domain* domain) {
  const auto body = [&]() -> Status {
    XRCM_RETURN_IF_ERROR(Of(domain).Close());
    delete &Of(domain);
    return {};
  };
  return Enter(__func__, body, domain);
}

ibv_context* xrcm_context(xrcm_domain* domain) {
  return Usable(domain) ? Of(domain).context().get() : nullptr;
}
ibv_xrcd* xrcm_xrcd(xrcm_domain* domain) {
  return Usable(domain) ? Of(domain).xrcd().get() : nullptr;
}
ibv_pd* xrcm_pd(xrcm_domain* domain) { return Usable(domain) ? Of(domain).pd() : nullptr; }
const char* xrcm_domain_name(xrcm_domain* domain) {
  return Usable(domain) ? Of(domain).name().c_str() : nullptr;
}
const char* xrcm_node(xrcm_domain* domain) {
  return Usable(domain) ? Of(domain).node().c_str() : nullptr;
}

int xrcm_query_port(xrcm_domain* domain, xrcm_port* port) {
  return Enter(__func__, [&] { return WriteStruct(Of(domain).port(), port); }, domain, port);
}

// Receive QPs.

int xrcm_create_rcv_qp(xrcm_domain* domain, uint32_t* qpn) {
  const auto body = [&](Daemon& daemon, Deadline deadline) -> Status {
    XRCM_ASSIGN_OR_RETURN(*qpn, daemon.CreateReceiveQp(deadline));
    return {};
  };
  return AskDaemon(__func__, domain, body, qpn);
}

int xrcm_modify_rcv_qp(xrcm_domain* domain, uint32_t qpn, const ibv_qp_attr* attr, int mask) {
  const auto body = [&](Daemon& daemon, Deadline deadline) {
    return daemon.ModifyReceiveQp(qpn, *attr, mask, deadline);
  };
  return AskDaemon(__func__, domain, body, attr);
}

int xrcm_query_rcv_qp(xrcm_domain* domain, uint32_t qpn, ibv_qp_attr* attr, int /*mask*/,
                      ibv_qp_init_attr* init_attr) {
  const auto body = [&](Daemon& daemon, Deadline deadline) -> Status {
    XRCM_ASSIGN_OR_RETURN(*attr, daemon.QueryReceiveQp(qpn, deadline));
    *init_attr = {.cap = attr->cap, .qp_type = IBV_QPT_XRC_RECV};
    return {};
  };
  return AskDaemon(__func__, domain, body, attr, init_attr);
}

int xrcm_reg_rcv_qp(xrcm_domain* domain, uint32_t qpn) {
  return AskDaemon(__func__, domain, [&](Daemon& daemon, Deadline deadline) {
    return daemon.RegisterReceiveQp(qpn, deadline);
  });
}

int xrcm_unreg_rcv_qp(xrcm_domain* domain, uint32_t qpn) {
  return AskDaemon(__func__, domain, [&](Daemon& daemon, Deadline deadline) {
    return daemon.UnregisterReceiveQp(qpn, deadline);
  });
}

// Queues.

int xrcm_create_queue(xrcm_domain* domain, const xrcm_queue_options* options, xrcm_queue** out) {
  const auto body = [&]() -> Status {
    XRCM_ASSIGN_OR_RETURN(const xrcm_queue_options chosen, ReadStruct(options));
    return HandOver(Queue::Create(Of(domain), chosen), out);
  };
  return Enter(__func__, body, domain, out);
}

int xrcm_destroy_queue(xrcm_queue* queue) {
  const auto body = [&]() -> Status {
    XRCM_RETURN_IF_ERROR(Of(queue).Destroy());
    delete &Of(queue);
    return {};
  };
  return Enter(__func__, body, queue);
}

int xrcm_abandon_queue(xrcm_queue* queue) {
  const auto body = [&]() -> Status {
    XRCM_RETURN_IF_ERROR(Of(queue).Abandon());
    delete &Of(queue);
    return {};
  };
  return Enter(__func__, body, queue);
}

int xrcm_publish(xrcm_queue* queue, uint32_t rank, uint32_t index, const void* data,
                 size_t length) {
  const auto* bytes = static_cast<const char*>(OrEmpty(data, length));
  const auto body = [&]() -> Status {
    if (length > XRCM_DATA_MAX) {
      return Error{EINVAL, "publish: " + std::to_string(length) +
                               " bytes of data are more than the limit of " +
                               std::to_string(XRCM_DATA_MAX)};
    }
    return Of(queue).Publish({rank, index}, {bytes, length});
  };
  return Enter(__func__, body, queue, bytes);
}

int xrcm_queue_address(xrcm_queue* queue, xrcm_address* address) {
  const auto body = [&]() -> Status {
    XRCM_ASSIGN_OR_RETURN(*address, Of(queue).address());
    return {};
  };
  return Enter(__func__, body, queue, address);
}

int xrcm_arm_queue(xrcm_queue* queue, uint32_t limit) {
  return Enter(__func__, [&] { return Of(queue).srq().ArmLimit(limit); }, queue);
}

ibv_srq* xrcm_queue_srq(xrcm_queue* queue) {
  return Usable(queue) ? Of(queue).srq().get() : nullptr;
}
ibv_cq* xrcm_queue_cq(xrcm_queue* queue) { return Usable(queue) ? Of(queue).cq().get() : nullptr; }
uint32_t xrcm_queue_srqn(xrcm_queue* queue) {
  return Usable(queue) ? Value(Of(queue).srq().srqn()) : 0;
}

// Endpoints.

int xrcm_create_endpoint(xrcm_domain* domain, const xrcm_endpoint_options* options,
                         xrcm_endpoint** out) {
  const auto body = [&]() -> Status {
    XRCM_ASSIGN_OR_RETURN(const xrcm_endpoint_options chosen, ReadStruct(options));
    return HandOver(Endpoint::Create(Of(domain), chosen), out);
  };
  return Enter(__func__, body, domain, out);
}

int xrcm_destroy_endpoint(xrcm_endpoint* endpoint) {
  const auto body = [&] {
    delete &Of(endpoint);
    return Status();
  };
  return Enter(__func__, body, endpoint);
}

int xrcm_query_endpoint(xrcm_endpoint* endpoint, xrcm_endpoint_options* options) {
  const auto body = [&] { return WriteStruct(Of(endpoint).options(), options); };
  return Enter(__func__, body, endpoint, options);
}

int xrcm_endpoint_fd(xrcm_endpoint* endpoint) {
  return DescriptorOf(__func__, [&] { return Of(endpoint).mailbox().fd(); }, endpoint);
}

int xrcm_resolve(xrcm_endpoint* endpoint, const xrcm_address* addresses, size_t count, int flags,
                 uint32_t timeout_ms, xrcm_destination** out) {
  const auto body = [&] {
    return Of(endpoint).Resolve({addresses, count}, flags, timeout_ms, out);
  };
  return Enter(__func__, body, endpoint, OrEmpty(addresses, count), OrEmpty(out, count));
}

int xrcm_connect(xrcm_destination* const* destinations, size_t count, int flags,
                 uint32_t timeout_ms) {
  const auto body = [&] {
    return Of(destinations[0])
        .connection->endpoint()
        .Connect({destinations, count}, flags, timeout_ms);
  };
  if (count == 0) return 0;
  return Enter(__func__, body, destinations == nullptr ? nullptr : destinations[0]);
}

int xrcm_disconnect(xrcm_endpoint* endpoint, const char* node) {
  const auto body = [&] {
    Of(endpoint).Disconnect(node);
    return Status();
  };
  return Enter(__func__, body, endpoint, node);
}

int xrcm_flush(xrcm_endpoint* endpoint) {
  bool finished = false;
  const auto body = [&] {
    finished = Of(endpoint).Flush();
    return Status();
  };
  const int code = Enter(__func__, body, endpoint);
  return code != 0 || finished ? code : EAGAIN;
}

// Destinations.

int xrcm_release(xrcm_destination* destination) {
  const auto body = [&] {
    Of(destination).connection->endpoint().Release(Of(destination));
    return Status();
  };
  return Enter(__func__, body, destination);
}

xrcm_state xrcm_destination_state(xrcm_destination* destination) {
  return Usable(destination) && !RanOutOfMemory(destination) ? Of(destination).PublicState()
                                                             : XRCM_STATE_FAILED;
}

int xrcm_destination_error(xrcm_destination* destination) {
  const auto body = [&] {
    if (RanOutOfMemory(destination)) throw EndpointOutOfMemory();
    const Error* error = Of(destination).CurrentError();
    return error == nullptr ? Status() : *error;
  };
  return Enter(__func__, body, destination);
}

int xrcm_destination_address(xrcm_destination* destination, xrcm_address* address) {
  if (!Usable(destination) || address == nullptr) {
    return RefuseCall(__func__, IsInherited(destination));
  }
  const Destination& self = Of(destination);
  *address = {self.connection->node().c_str(), self.key.rank, self.key.index};
  return 0;
}

const void* xrcm_destination_data(xrcm_destination* destination, size_t* length) {
  const bool known = Usable(destination) && Of(destination).known();
  if (length != nullptr) *length = known ? Of(destination).data.size() : 0;
  return known ? Of(destination).data.data() : nullptr;
}

const uint32_t* xrcm_destination_neighbours(xrcm_destination* destination, size_t* count) {
  const bool usable = Usable(destination);
  if (count != nullptr) *count = usable ? Of(destination).neighbours.size() : 0;
  return usable ? Of(destination).neighbours.data() : nullptr;
}

void xrcm_set_user_data(xrcm_destination* destination, void* user_data) {
  if (Usable(destination)) Of(destination).user_data = user_data;
}
void* xrcm_user_data(xrcm_destination* destination) {
  return Usable(destination) ? Of(destination).user_data : nullptr;
}

ibv_qp* xrcm_destination_qp(xrcm_destination* destination) {
  return Usable(destination) && Of(destination).open() ? Of(destination).connection->qp : nullptr;
}

int xrcm_query_qp(xrcm_destination* destination, ibv_qp_attr* attr, int mask,
                  ibv_qp_init_attr* init_attr) {
  const auto body = [&]() -> Status {
    if (!Of(destination).open()) return Error{ENOTCONN, "query QP: the destination is not ready"};
    XRCM_ASSIGN_OR_RETURN(const auto found, Of(destination).connection->send_qp.Query(mask));
    *attr = found.attr;
    *init_attr = found.init;
    return {};
  };
  return Enter(__func__, body, destination, attr, init_attr);
}

int xrcm_query_in_flight(xrcm_destination* destination, xrcm_in_flight* in_flight) {
  const auto body = [&] { return WriteStruct(Of(destination).QueryInFlight(), in_flight); };
  return Enter(__func__, body, destination, in_flight);
}

int xrcm_cut_connection(xrcm_destination* destination) {
  const auto body = [&] {
    Connection& connection = *Of(destination).connection;
    return connection.endpoint().CutConnection(connection);
  };
  return Enter(__func__, body, destination);
}

const char* xrcm_verdict_str(xrcm_verdict verdict) {
  constexpr const char* kWords[] = {"none",          "delivered", "gone", "rejected",
                                    "not delivered", "unknown",   "cut"};
  return static_cast<size_t>(verdict) < std::size(kWords) ? kWords[verdict] : "invalid";
}

// Events.

int xrcm_next_event(xrcm_domain* domain, xrcm_event* event) {
  if (Usable(domain) && event != nullptr && Of(domain).events().empty()) return EAGAIN;
  const auto body = [&]() -> Status {
    thread_local char message[1024];
    XRCM_RETURN_IF_ERROR(CheckStructSize(event->size));
    std::optional<PendingEvent> next = Of(domain).events().Pop();
    if (!next) return Error{EAGAIN, "there is no event"};
    message[next->message.copy(message, sizeof message - 1)] = '\0';
    next->fields.message = message;
    return WriteStruct(next->fields, event);
  };
  return Enter(__func__, body, domain, event);
}

int xrcm_event_fd(xrcm_domain* domain) {
  return DescriptorOf(__func__, [&] { return Of(domain).events().fd(); }, domain);
}
