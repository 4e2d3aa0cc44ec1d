// libxrcm for C++20: owning handles and Results over <xrcm/xrcm.h>, which states each call's rules
// and errors. Any thread may use a Domain or a Queue; an Endpoint and its Destinations belong to
// one thread at a time. Handles may be destroyed in any order: each keeps its domain open.
#ifndef XRCM_CLIENT_H_
#define XRCM_CLIENT_H_

#include <infiniband/verbs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "xrcm/result.h"
#include "xrcm/xrcm.h"

namespace xrcm {

// The error of the C call that just returned `code` on this thread.
inline Error LastError(int code) { return {code, xrcm_last_error()}; }

namespace internal {

inline Status Check(int code) { return code == 0 ? Status() : LastError(code); }

inline uint32_t Milliseconds(std::chrono::milliseconds time) {
  if (time.count() < 0) return 1;  // Already over; 0 would mean the default.
  return static_cast<uint32_t>(std::min<int64_t>(time.count(), UINT32_MAX));
}

// C strings end at the first NUL, which would name something else.
inline Status CheckName(const std::string& name) {
  if (name.find('\0') == std::string::npos) return {};
  return Error{EINVAL, "a name must not contain a NUL byte"};
}

// Owns a C handle, and keeps alive what it was made from.
template <typename T, int (*kDestroy)(T*)>
class Owner {
 public:
  explicit Owner(T* handle = nullptr, std::shared_ptr<void> parent = nullptr)
      : parent_(std::move(parent)), handle_(handle) {}
  Owner(Owner&& other) noexcept
      : parent_(std::move(other.parent_)), handle_(std::exchange(other.handle_, nullptr)) {}
  Owner& operator=(Owner&& other) noexcept {
    Owner taken(std::move(other));
    std::swap(parent_, taken.parent_);
    std::swap(handle_, taken.handle_);
    return *this;
  }
  ~Owner() {
    if (handle_ != nullptr) kDestroy(handle_);
  }

  T* get() const { return handle_; }
  Status Destroy() {
    if (const int code = kDestroy(handle_); code != 0) return LastError(code);
    handle_ = nullptr;
    parent_.reset();
    return {};
  }

 private:
  std::shared_ptr<void> parent_;
  T* handle_;
};

}  // namespace internal

inline constexpr uint32_t kAnyRank = XRCM_ANY_RANK;

struct Address {
  std::string node;
  uint32_t rank = 0;
  uint32_t index = 0;

  friend bool operator==(const Address&, const Address&) = default;
};

// In all options, 0 and empty mean the default.
struct DomainOptions {
  std::string name;  // Default: the launch's.
  int oflag = O_CREAT;
  std::string socket;
  std::string rail;
  ibv_context* context = nullptr;
  ibv_pd* pd = nullptr;
  std::chrono::milliseconds timeout{0};
  uint32_t expected_nodes = 0;
  std::string connect_ahead{};
};

struct QueueOptions {
  uint32_t depth = 0;
  uint32_t max_sge = 0;
  ibv_cq* cq = nullptr;
  ibv_pd* pd = nullptr;
};

struct EndpointOptions {
  uint32_t depth = 0;
  uint32_t max_sge = 0;
  uint32_t max_inline = 0;
  uint32_t cq_entries = 0;
  ibv_cq* cq = nullptr;
  ibv_pd* pd = nullptr;
  uint32_t reduced_depth = 0;
  uint32_t least_depth = 0;
};

struct ResolveOptions {
  int flags = XRCM_CONNECT;  // A set of xrcm_flags.
  std::chrono::milliseconds timeout{0};
};

struct QpAttributes {
  ibv_qp_attr attr{};
  ibv_qp_init_attr init{};
};

using Completion = xrcm_completion;
using Event = xrcm_event;

// A view of a handle that its Endpoint owns. Cheap to copy.
class Destination {
 public:
  Destination() = default;
  // From a Completion or an Event.
  explicit Destination(xrcm_destination* handle) : handle_(handle) {}

  xrcm_destination* get() const { return handle_; }
  xrcm_state state() const { return xrcm_destination_state(handle_); }
  Status status() const { return internal::Check(xrcm_destination_error(handle_)); }
  Address address() const {
    xrcm_address address{"", 0, 0};
    xrcm_destination_address(handle_, &address);
    return {address.node, address.rank, address.index};
  }
  std::span<const std::byte> data() const {
    size_t length = 0;
    const void* data = xrcm_destination_data(handle_, &length);
    return {static_cast<const std::byte*>(data), length};
  }
  std::span<const uint32_t> neighbours() const {
    size_t count = 0;
    const uint32_t* ranks = xrcm_destination_neighbours(handle_, &count);
    return {ranks, count};
  }
  void* user_data() const { return xrcm_user_data(handle_); }
  void set_user_data(void* user_data) const { xrcm_set_user_data(handle_, user_data); }
  ibv_qp* qp() const { return xrcm_destination_qp(handle_); }
  Result<QpAttributes> QueryQp(int mask = IBV_QP_STATE) const {
    QpAttributes out;
    if (const int code = xrcm_query_qp(handle_, &out.attr, mask, &out.init)) return LastError(code);
    return out;
  }
  Result<xrcm_in_flight> QueryInFlight() const {
    xrcm_in_flight out{};
    out.size = sizeof(out);
    if (const int code = xrcm_query_in_flight(handle_, &out)) return LastError(code);
    return out;
  }
  Status CutConnection() const { return internal::Check(xrcm_cut_connection(handle_)); }

  friend bool operator==(const Destination&, const Destination&) = default;

 private:
  xrcm_destination* handle_ = nullptr;
};

class Endpoint {
 public:
  Endpoint() = default;

  Result<Destination> Resolve(const Address& address, const ResolveOptions& options = {}) {
    auto all = Resolve(std::span(&address, 1), options);
    if (!all) return all.error();
    return all->front();
  }
  // Fails as a whole. To learn each one's fate, pass XRCM_NOWAIT, Connect, and read each status().
  Result<std::vector<Destination>> Resolve(std::span<const Address> addresses,
                                           const ResolveOptions& options = {}) {
    std::vector<xrcm_address> in;
    in.reserve(addresses.size());
    for (const Address& address : addresses) {
      if (Status name = internal::CheckName(address.node); !name) return name.error();
      in.push_back({address.node.c_str(), address.rank, address.index});
    }
    std::vector<xrcm_destination*> out(in.size());
    const int code = xrcm_resolve(get(), in.data(), in.size(), options.flags,
                                  internal::Milliseconds(options.timeout), out.data());
    if (code == 0) return std::vector<Destination>(out.begin(), out.end());
    Error error = LastError(code);
    for (xrcm_destination* handle : out) {
      if (handle != nullptr) xrcm_release(handle);
    }
    return error;
  }
  Status Connect(std::span<const Destination> destinations, int flags = 0,
                 std::chrono::milliseconds timeout = {}) {
    std::vector<xrcm_destination*> handles;
    handles.reserve(destinations.size());
    for (const Destination& destination : destinations) handles.push_back(destination.get());
    return internal::Check(
        xrcm_connect(handles.data(), handles.size(), flags, internal::Milliseconds(timeout)));
  }
  Status Disconnect(const std::string& node) {
    if (Status name = internal::CheckName(node); !name) return name;
    return internal::Check(xrcm_disconnect(get(), node.c_str()));
  }
  Status Release(Destination destination) {
    return internal::Check(xrcm_release(destination.get()));
  }

  // 0, EAGAIN (poll, then try again), or an errno for LastError. Not a Status, since a full QP is
  // routine and must not cost an allocation.
  [[nodiscard]] int Post(Destination destination, ibv_send_wr* wr, ibv_send_wr** bad_wr = nullptr) {
    return xrcm_post(destination.get(), wr, bad_wr);
  }
  // The part of `slots` that it filled. Throws BadResult if the CQ itself has failed.
  std::span<Completion> Poll(std::span<Completion> slots) {
    const int count = xrcm_poll(get(), slots.data(), static_cast<int>(slots.size()));
    if (count < 0) throw BadResult(LastError(-count));
    return slots.first(static_cast<size_t>(count));
  }
  // Whether every request has finished. If not, poll and ask again.
  [[nodiscard]] bool Flush() { return xrcm_flush(get()) == 0; }

  EndpointOptions options() const {
    xrcm_endpoint_options in{};
    in.size = sizeof in;
    xrcm_query_endpoint(get(), &in);
    return {in.depth, in.max_sge, in.max_inline,    in.cq_entries,
            in.cq,    in.pd,      in.reduced_depth, in.least_depth};
  }
  int fd() const { return xrcm_endpoint_fd(get()); }
  xrcm_endpoint* get() const { return owner_.get(); }
  Status Destroy() { return owner_.Destroy(); }

 private:
  friend class Domain;
  Endpoint(xrcm_endpoint* handle, std::shared_ptr<void> domain)
      : owner_(handle, std::move(domain)) {}

  internal::Owner<xrcm_endpoint, xrcm_destroy_endpoint> owner_;
};

// One that shares an endpoint's CQ must end on that endpoint's thread.
class Queue {
 public:
  Queue() = default;

  Status PostReceive(ibv_recv_wr* wr, ibv_recv_wr** bad_wr = nullptr) {
    return internal::Check(xrcm_post_receive(get(), wr, bad_wr));
  }
  Status PostReceive(uint64_t wr_id, ibv_sge buffer) {
    ibv_recv_wr wr{wr_id, nullptr, &buffer, 1};
    return PostReceive(&wr);
  }
  // Gives the address, with the daemon's choice for kAnyRank.
  Result<Address> Publish(uint32_t rank, uint32_t index = 0, std::span<const std::byte> data = {}) {
    xrcm_address address{};
    int code = xrcm_publish(get(), rank, index, data.data(), data.size());
    if (code == 0) code = xrcm_queue_address(get(), &address);
    if (code != 0) return LastError(code);
    return Address{address.node, address.rank, address.index};
  }
  Status Arm(uint32_t limit) { return internal::Check(xrcm_arm_queue(get(), limit)); }
  // ibv_poll_cq, for a CQ that no endpoint shares. Throws BadResult if the CQ itself has failed.
  std::span<ibv_wc> Poll(std::span<ibv_wc> slots) {
    ibv_cq* const queue_cq = cq();
    if (queue_cq == nullptr) throw BadResult({EINVAL, "poll: the queue is not open"});
    const int count = ibv_poll_cq(queue_cq, static_cast<int>(slots.size()), slots.data());
    if (count < 0) throw BadResult({EIO, "poll: the queue's CQ has failed"});
    return slots.first(static_cast<size_t>(count));
  }

  ibv_srq* srq() const { return xrcm_queue_srq(get()); }
  ibv_cq* cq() const { return xrcm_queue_cq(get()); }
  uint32_t srqn() const { return xrcm_queue_srqn(get()); }
  xrcm_queue* get() const { return owner_.get(); }
  Status Destroy() { return owner_.Destroy(); }

 private:
  friend class Domain;
  Queue(xrcm_queue* handle, std::shared_ptr<void> domain) : owner_(handle, std::move(domain)) {}

  internal::Owner<xrcm_queue, xrcm_destroy_queue> owner_;
};

// Memory that is registered with a domain's PD. The memory itself stays the caller's.
class Region {
 public:
  Region() = default;

  // A part of the region, for a work request.
  ibv_sge Slice(size_t offset, uint32_t length) const {
    return {reinterpret_cast<uintptr_t>(get()->addr) + offset, length, get()->lkey};
  }
  ibv_mr* get() const { return owner_.get() == nullptr ? nullptr : owner_.get()->mr; }

 private:
  friend class Domain;
  struct Registration {
    ibv_mr* mr = nullptr;
    pid_t process = getpid();
  };

  explicit Region(std::shared_ptr<void> domain) : owner_(new Registration, std::move(domain)) {}
  // A region that a forked child has inherited is still the parent's.
  static int Deregister(Registration* region) {
    if (region->mr != nullptr && region->process == getpid()) ibv_dereg_mr(region->mr);
    delete region;
    return 0;
  }

  internal::Owner<Registration, Deregister> owner_;
};

class Domain {
 public:
  Domain() = default;
  Domain(Domain&&) noexcept = default;
  Domain& operator=(Domain&&) noexcept = default;

  static Result<std::string> DefaultName() {
    char name[XRCM_NAME_MAX + 1];
    if (const int code = xrcm_default_domain(name, sizeof name)) return LastError(code);
    return std::string(name);
  }

  // The rails that `options.rail`, or else XRCM_RAIL, selects. See xrcm_list_rails.
  static Result<std::vector<xrcm_rail>> ListRails(const DomainOptions& options = {}) {
    if (Status text = internal::CheckName(options.socket + options.rail); !text) {
      return text.error();
    }
    xrcm_options in{};
    in.size = sizeof in;
    in.socket = options.socket.c_str();
    in.rail = options.rail.c_str();
    in.timeout_ms = internal::Milliseconds(options.timeout);
    std::vector<xrcm_rail> rails(XRCM_RAILS_MAX);
    rails[0].size = sizeof(xrcm_rail);
    size_t count = 0;
    if (const int code = xrcm_list_rails(&in, rails.data(), rails.size(), &count)) {
      return LastError(code);
    }
    if (count < rails.size()) rails.resize(count);
    return rails;
  }

  static Result<Domain> Open(const DomainOptions& options = {}) {
    const Result<std::string> name = options.name.empty() ? DefaultName() : options.name;
    if (!name) return name.error();
    if (Status text =
            internal::CheckName(*name + options.socket + options.rail + options.connect_ahead);
        !text) {
      return text.error();
    }
    const xrcm_options in{
        sizeof in, options.socket.c_str(), options.rail.c_str(), options.context, options.pd,
        internal::Milliseconds(options.timeout),
        /*reserved=*/0, options.expected_nodes,
        /*reserved2=*/0,
        // An earlier libxrcm refuses a field that it does not know, unless it is 0.
        options.connect_ahead.empty() ? nullptr : options.connect_ahead.c_str()};
    xrcm_domain* handle = nullptr;
    if (const int code = xrcm_open_domain(name->c_str(), options.oflag, &in, &handle)) {
      return LastError(code);
    }
    Domain domain;
    domain.owner_ = std::make_shared<Owner>(handle);
    return domain;
  }
  // Closes it now, where the destructor leaves that to the last Queue, Endpoint or Region.
  Status Close() {
    if (owner_ == nullptr) return internal::Check(xrcm_close_domain(nullptr));
    if (owner_.use_count() > 1) {
      return Error{EBUSY, "close domain: destroy its queues, endpoints and regions first"};
    }
    return owner_->Destroy();
  }

  Result<Queue> CreateQueue(const QueueOptions& options = {}) {
    const xrcm_queue_options in{sizeof in, options.depth, options.max_sge, options.cq, options.pd};
    xrcm_queue* handle = nullptr;
    if (const int code = xrcm_create_queue(get(), &in, &handle)) return LastError(code);
    return Queue(handle, owner_);
  }
  Result<Endpoint> CreateEndpoint(const EndpointOptions& options = {}) {
    const xrcm_endpoint_options in{sizeof in,          options.depth,         options.max_sge,
                                   options.max_inline, options.cq_entries,    options.cq,
                                   options.pd,         options.reduced_depth, options.least_depth};
    xrcm_endpoint* handle = nullptr;
    if (const int code = xrcm_create_endpoint(get(), &in, &handle)) return LastError(code);
    return Endpoint(handle, owner_);
  }
  // `access` is a set of ibv_access_flags. Allow remote access only once the queues exist.
  Result<Region> Register(void* address, size_t length, unsigned access = IBV_ACCESS_LOCAL_WRITE) {
    if (pd() == nullptr) return Error{EINVAL, "register memory: the domain is not open"};
    Region region(owner_);
    region.owner_.get()->mr = ibv_reg_mr(pd(), address, length, access);
    if (region.get() != nullptr) return region;
    const int code = errno > 0 ? errno : EIO;
    const bool over_limit = code == ENOMEM || code == EPERM;
    return Error{code, "register " + std::to_string(length) +
                           " bytes of memory: " + std::generic_category().message(code) +
                           (over_limit ? ". Check the locked-memory limit (`ulimit -l`)" : "")};
  }

  Result<uint32_t> CreateReceiveQp() {
    uint32_t qpn = 0;
    if (const int code = xrcm_create_rcv_qp(get(), &qpn)) return LastError(code);
    return qpn;
  }
  Status ModifyReceiveQp(uint32_t qpn, const ibv_qp_attr& attr, int mask) {
    return internal::Check(xrcm_modify_rcv_qp(get(), qpn, &attr, mask));
  }
  Result<QpAttributes> QueryReceiveQp(uint32_t qpn) {
    QpAttributes out;
    const int code = xrcm_query_rcv_qp(get(), qpn, &out.attr, IBV_QP_STATE, &out.init);
    if (code != 0) return LastError(code);
    return out;
  }
  Status RegisterReceiveQp(uint32_t qpn) { return internal::Check(xrcm_reg_rcv_qp(get(), qpn)); }
  Status UnregisterReceiveQp(uint32_t qpn) {
    return internal::Check(xrcm_unreg_rcv_qp(get(), qpn));
  }

  std::optional<Event> NextEvent() {
    Event event{};
    event.size = sizeof event;
    if (xrcm_next_event(get(), &event) != 0) return std::nullopt;
    return event;
  }
  int event_fd() const { return xrcm_event_fd(get()); }

  std::string_view name() const { return View(xrcm_domain_name(get())); }
  std::string_view node() const { return View(xrcm_node(get())); }
  xrcm_port port() const {
    xrcm_port port{};
    port.size = sizeof port;
    xrcm_query_port(get(), &port);
    return port;
  }
  ibv_context* context() const { return xrcm_context(get()); }
  ibv_pd* pd() const { return xrcm_pd(get()); }
  ibv_xrcd* xrcd() const { return xrcm_xrcd(get()); }
  xrcm_domain* get() const { return owner_ == nullptr ? nullptr : owner_->get(); }

 private:
  using Owner = internal::Owner<xrcm_domain, xrcm_close_domain>;

  static std::string_view View(const char* text) { return text == nullptr ? "" : text; }

  std::shared_ptr<Owner> owner_;
};

}  // namespace xrcm

#endif  // XRCM_CLIENT_H_
