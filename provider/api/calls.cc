#include "provider/api/calls.h"

#include <rdma/fi_collective.h>
#include <rdma/fi_tagged.h>

#include "provider/api/endpoint.h"
#include "provider/api/info.h"
#include "provider/api/rma_calls.h"

namespace xrcm::ofi {
namespace {

// FI_MORE is a hint, and is ignored.
constexpr uint64_t kSendMsgFlags = kSendOpFlags | FI_REMOTE_CQ_DATA | FI_FENCE | FI_MORE;
constexpr uint64_t kReceiveMsgFlags = kReceiveOpFlags | FI_MORE;
constexpr uint64_t kTaggedReceiveMsgFlags =
    FI_COMPLETION | FI_PEEK | FI_CLAIM | FI_DISCARD | FI_MORE;

Handle& HandleOf(fid_ep* ep) { return *static_cast<Handle*>(ep); }

// An untagged call shares the code of the tagged one, with FI_MSG in kFlags and a tag of 0.

template <uint64_t kFlags>
ssize_t SendVector(fid_ep* ep, const iovec* iov, void**, size_t count, uint64_t data, fi_addr_t to,
                   uint64_t tag, void* context) {
  const uint64_t defaults = (kFlags & kSilent) != 0 ? 0 : HandleOf(ep).send_flags;
  Operation operation = {kFlags | defaults, {iov, count}, to, context, tag, 0, data};
  return HandleOf(ep).endpoint->Send(operation);
}

template <uint64_t kFlags>
ssize_t SendBuffer(fid_ep* ep, const void* buffer, size_t size, void*, uint64_t data, fi_addr_t to,
                   uint64_t tag, void* context) {
  const iovec iov = {const_cast<void*>(buffer), size};
  return SendVector<kFlags>(ep, &iov, nullptr, 1, data, to, tag, context);
}

template <uint64_t kFlags>
ssize_t Inject(fid_ep* ep, const void* buffer, size_t size, uint64_t data, fi_addr_t to,
               uint64_t tag) {
  return SendBuffer < kFlags | FI_INJECT |
         kSilent > (ep, buffer, size, nullptr, data, to, tag, nullptr);
}

template <uint64_t kKind>
ssize_t ReceiveVector(fid_ep* ep, const iovec* iov, void**, size_t count, fi_addr_t from,
                      uint64_t tag, uint64_t ignore, void* context) {
  constexpr uint64_t kAllowed = kKind == FI_MSG ? kReceiveMsgFlags : kTaggedReceiveMsgFlags;
  Operation operation = {
      kKind | (HandleOf(ep).receive_flags & kAllowed), {iov, count}, from, context, tag, ignore};
  return HandleOf(ep).endpoint->Receive(operation);
}

template <uint64_t kKind>
ssize_t ReceiveBuffer(fid_ep* ep, void* buffer, size_t size, void*, fi_addr_t from, uint64_t tag,
                      uint64_t ignore, void* context) {
  const iovec iov = {buffer, size};
  return ReceiveVector<kKind>(ep, &iov, nullptr, 1, from, tag, ignore, context);
}

Operation Describe(const fi_msg& message, uint64_t flags) {
  return {.flags = flags | FI_MSG,
          .segments = {message.msg_iov, message.iov_count},
          .peer = message.addr,
          .context = message.context,
          .data = message.data};
}

Operation Describe(const fi_msg_tagged& message, uint64_t flags) {
  return {.flags = flags | FI_TAGGED,
          .segments = {message.msg_iov, message.iov_count},
          .peer = message.addr,
          .context = message.context,
          .tag = message.tag,
          .ignore = message.ignore,
          .data = message.data};
}

template <typename Description>
ssize_t SendMessage(fid_ep* ep, const Description* message, uint64_t flags) {
  if ((flags & ~kSendMsgFlags) != 0) return -FI_EBADFLAGS;
  Operation operation = Describe(*message, flags);
  return HandleOf(ep).endpoint->Send(operation);
}

// MPIs pass their receives the flags of their sends, which mean nothing here.
template <uint64_t kAllowed, typename Description>
ssize_t ReceiveMessage(fid_ep* ep, const Description* message, uint64_t flags) {
  if ((flags & ~(kAllowed | FI_REMOTE_CQ_DATA)) != 0) return -FI_EBADFLAGS;
  Operation operation = Describe(*message, flags & kAllowed);
  return HandleOf(ep).endpoint->Receive(operation);
}

fi_ops_msg untagged_calls = {
    .size = sizeof(fi_ops_msg),
    .recv =
        [](fid_ep* ep, void* buffer, size_t size, void*, fi_addr_t from, void* context) {
          return ReceiveBuffer<FI_MSG>(ep, buffer, size, nullptr, from, 0, 0, context);
        },
    .recvv =
        [](fid_ep* ep, const iovec* iov, void**, size_t count, fi_addr_t from, void* context) {
          return ReceiveVector<FI_MSG>(ep, iov, nullptr, count, from, 0, 0, context);
        },
    .recvmsg = ReceiveMessage<kReceiveMsgFlags>,
    .send =
        [](fid_ep* ep, const void* buffer, size_t size, void*, fi_addr_t to, void* context) {
          return SendBuffer<FI_MSG>(ep, buffer, size, nullptr, 0, to, 0, context);
        },
    .sendv =
        [](fid_ep* ep, const iovec* iov, void**, size_t count, fi_addr_t to, void* context) {
          return SendVector<FI_MSG>(ep, iov, nullptr, count, 0, to, 0, context);
        },
    .sendmsg = SendMessage,
    .inject = [](fid_ep* ep, const void* buffer, size_t size,
                 fi_addr_t to) { return Inject<FI_MSG>(ep, buffer, size, 0, to, 0); },
    .senddata =
        [](fid_ep* ep, const void* buffer, size_t size, void*, uint64_t data, fi_addr_t to,
           void* context) {
          return SendBuffer < FI_MSG |
                 FI_REMOTE_CQ_DATA > (ep, buffer, size, nullptr, data, to, 0, context);
        },
    .injectdata =
        [](fid_ep* ep, const void* buffer, size_t size, uint64_t data, fi_addr_t to) {
          return Inject < FI_MSG | FI_REMOTE_CQ_DATA > (ep, buffer, size, data, to, 0);
        },
};

fi_ops_tagged tagged_calls = {
    .size = sizeof(fi_ops_tagged),
    .recv = ReceiveBuffer<FI_TAGGED>,
    .recvv = ReceiveVector<FI_TAGGED>,
    .recvmsg = ReceiveMessage<kTaggedReceiveMsgFlags>,
    .send =
        [](fid_ep* ep, const void* buffer, size_t size, void*, fi_addr_t to, uint64_t tag,
           void* context) {
          return SendBuffer<FI_TAGGED>(ep, buffer, size, nullptr, 0, to, tag, context);
        },
    .sendv =
        [](fid_ep* ep, const iovec* iov, void**, size_t count, fi_addr_t to, uint64_t tag,
           void* context) {
          return SendVector<FI_TAGGED>(ep, iov, nullptr, count, 0, to, tag, context);
        },
    .sendmsg = SendMessage,
    .inject = [](fid_ep* ep, const void* buffer, size_t size, fi_addr_t to,
                 uint64_t tag) { return Inject<FI_TAGGED>(ep, buffer, size, 0, to, tag); },
    .senddata = SendBuffer < FI_TAGGED | FI_REMOTE_CQ_DATA >,
    .injectdata = Inject < FI_TAGGED | FI_REMOTE_CQ_DATA >,
};

fi_ops_collective no_collectives = {sizeof(fi_ops_collective),
                                    NotOffered,
                                    NotOffered,
                                    NotOffered,
                                    NotOffered,
                                    NotOffered,
                                    NotOffered,
                                    NotOffered,
                                    NotOffered,
                                    NotOffered,
#if FI_MAJOR_VERSION > 1 || FI_MINOR_VERSION >= 17
                                    NotOffered,
#endif
                                    NotOffered};

}  // namespace

void SetTransferCalls(fid_ep& handle) {
  handle.msg = &untagged_calls;
  handle.tagged = &tagged_calls;
  handle.rma = &rma_calls;
  handle.atomic = &atomic_calls;
  handle.collective = &no_collectives;
}

}  // namespace xrcm::ofi
