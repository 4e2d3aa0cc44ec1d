// protobuf-c's messages under short names, with owners for their memory. Any thread.
#ifndef CLIENT_LIB_RPC_WIRE_H_
#define CLIENT_LIB_RPC_WIRE_H_

#include <memory_resource>
#include <new>
#include <string>
#include <string_view>

#include "xrcm/v1/admin.pb-c.h"
#include "xrcm/v1/client.pb-c.h"

namespace xrcm::client::wire {

template <typename T>
const ProtobufCMessageDescriptor* DescriptorOf() = delete;

// NOLINTBEGIN(bugprone-macro-parentheses): a type's name takes none.
#define XRCM_MESSAGE(Type, lower_case)                            \
  using Type = Xrcm__V1__##Type;                                  \
  template <>                                                     \
  inline const ProtobufCMessageDescriptor* DescriptorOf<Type>() { \
    return &xrcm__v1__##lower_case##__descriptor;                 \
  }
// NOLINTEND(bugprone-macro-parentheses)
XRCM_MESSAGE(AddressVector, address_vector)
XRCM_MESSAGE(AttachReply, attach_reply)
XRCM_MESSAGE(AttachRequest, attach_request)
XRCM_MESSAGE(Attached, attached)
XRCM_MESSAGE(AwaitQpReply, await_qp_reply)
XRCM_MESSAGE(AwaitQpRequest, await_qp_request)
XRCM_MESSAGE(CheckQueueReply, check_queue_reply)
XRCM_MESSAGE(CheckQueueRequest, check_queue_request)
XRCM_MESSAGE(ConnectReply, connect_reply)
XRCM_MESSAGE(ConnectRequest, connect_request)
XRCM_MESSAGE(Connected, connected)
XRCM_MESSAGE(ConnectionId, connection_id)
XRCM_MESSAGE(ConnectionRequest, connection_request)
XRCM_MESSAGE(CreateReceiveQpReply, create_receive_qp_reply)
XRCM_MESSAGE(CreateReceiveQpRequest, create_receive_qp_request)
XRCM_MESSAGE(Destination, destination)
XRCM_MESSAGE(DetachReply, detach_reply)
XRCM_MESSAGE(DetachRequest, detach_request)
XRCM_MESSAGE(DeviceInfo, device_info)
XRCM_MESSAGE(DisconnectReply, disconnect_reply)
XRCM_MESSAGE(DisconnectRequest, disconnect_request)
XRCM_MESSAGE(Epoch, epoch)
XRCM_MESSAGE(Error, error)
XRCM_MESSAGE(Event, event)
XRCM_MESSAGE(IdleConnection, idle_connection)
XRCM_MESSAGE(JobLabels, job_labels)
XRCM_MESSAGE(ListDevicesReply, list_devices_reply)
XRCM_MESSAGE(ModifyReceiveQpReply, modify_receive_qp_reply)
XRCM_MESSAGE(ModifyReceiveQpRequest, modify_receive_qp_request)
XRCM_MESSAGE(NodeStatus, node_status)
XRCM_MESSAGE(Patience, patience)
XRCM_MESSAGE(Port, port)
XRCM_MESSAGE(PublishQueueReply, publish_queue_reply)
XRCM_MESSAGE(PublishQueueRequest, publish_queue_request)
XRCM_MESSAGE(QpAttributes, qp_attributes)
XRCM_MESSAGE(QpCapacities, qp_capacities)
XRCM_MESSAGE(QueryReceiveQpReply, query_receive_qp_reply)
XRCM_MESSAGE(QueryReceiveQpRequest, query_receive_qp_request)
XRCM_MESSAGE(QueueKey, queue_key)
XRCM_MESSAGE(RegisterReceiveQpReply, register_receive_qp_reply)
XRCM_MESSAGE(RegisterReceiveQpRequest, register_receive_qp_request)
XRCM_MESSAGE(ReserveQueueReply, reserve_queue_reply)
XRCM_MESSAGE(ReserveQueueRequest, reserve_queue_request)
XRCM_MESSAGE(ResolveReply, resolve_reply)
XRCM_MESSAGE(ResolveRequest, resolve_request)
XRCM_MESSAGE(Resolved, resolved)
XRCM_MESSAGE(UnregisterReceiveQpReply, unregister_receive_qp_reply)
XRCM_MESSAGE(UnregisterReceiveQpRequest, unregister_receive_qp_request)
XRCM_MESSAGE(WithdrawQueueReply, withdraw_queue_reply)
XRCM_MESSAGE(WithdrawQueueRequest, withdraw_queue_request)
#undef XRCM_MESSAGE

// Owns the messages within a request, which protobuf-c takes by pointer.
class Parts {
 public:
  template <typename T>
  T* Add(T message) {
    message.base.descriptor = DescriptorOf<T>();
    return allocator_.new_object<T>(message);
  }

  // A repeated field, with the message that `convert` gives for each item.
  template <typename Items, typename Convert>
  auto* AddEach(const Items& items, Convert convert) {
    auto* list = allocator_.allocate_object<decltype(Add(convert(items[0])))>(items.size());
    for (size_t i = 0; i < items.size(); ++i) list[i] = Add(convert(items[i]));
    return list;
  }

 private:
  std::pmr::monotonic_buffer_resource memory_{std::pmr::new_delete_resource()};
  std::pmr::polymorphic_allocator<> allocator_{&memory_};
};

// The pointers in `message` are borrowed.
template <typename T>
std::string Encode(T message) {
  message.base.descriptor = DescriptorOf<T>();
  std::string bytes(protobuf_c_message_get_packed_size(&message.base), '\0');
  protobuf_c_message_pack(&message.base, reinterpret_cast<uint8_t*>(bytes.data()));
  return bytes;
}

// A message that was not sent is a null pointer, and reads as one whose fields are all zero.
template <typename T>
const T& OrEmpty(const T* message) {
  static constexpr T kEmpty{};
  return message == nullptr ? kEmpty : *message;
}

// Owns what decoding allocates, in a few blocks: a batch has thousands of small parts. It is an
// empty message until Parse succeeds.
template <typename T>
class Decoded {
 public:
  bool Parse(std::string_view bytes) {
    message_ = nullptr;
    memory_.release();
    out_of_memory_ = false;
    ProtobufCAllocator allocator = {
        .alloc = Allocate, .free = [](void*, void*) {}, .allocator_data = this};
    message_ = reinterpret_cast<const T*>(
        protobuf_c_message_unpack(DescriptorOf<T>(), &allocator, bytes.size(),
                                  reinterpret_cast<const uint8_t*>(bytes.data())));
    // protobuf-c gives the same answer for a lack of memory as for a bad message.
    if (out_of_memory_) throw std::bad_alloc();
    return message_ != nullptr;
  }
  const T& operator*() const { return OrEmpty(message_); }
  const T* operator->() const { return &**this; }

 private:
  static void* Allocate(void* decoded, size_t size) {
    auto& self = *static_cast<Decoded*>(decoded);
    try {
      return self.memory_.allocate(size);
    } catch (const std::bad_alloc&) {
      self.out_of_memory_ = true;
      return nullptr;
    }
  }

  std::pmr::monotonic_buffer_resource memory_{std::pmr::new_delete_resource()};
  const T* message_ = nullptr;
  bool out_of_memory_ = false;
};

inline std::string Text(const char* text) { return text == nullptr ? "" : text; }

// protobuf-c's structs have no const, but encoding writes nothing.
inline char* Borrow(const std::string& text) { return const_cast<char*>(text.c_str()); }
inline ProtobufCBinaryData BorrowBytes(const void* data, size_t size) {
  return {size, static_cast<uint8_t*>(const_cast<void*>(data))};
}

}  // namespace xrcm::client::wire

#endif  // CLIENT_LIB_RPC_WIRE_H_
