#include "provider/api/rma_calls.h"

#include "provider/api/endpoint.h"

namespace xrcm::ofi {
namespace {

// `flags` has FI_READ or FI_WRITE.
ssize_t Transfer(fid_ep* ep, uint64_t flags, std::span<const iovec> local, uint64_t data,
                 fi_addr_t peer, uint64_t address, uint64_t key, void* context) {
  if (local.size() > kMaxSegments) return -FI_EINVAL;
  RmaOperation operation = {flags | FI_RMA, peer, context, data, key, address};
  // An endpoint's default flags may have these, which mean nothing for a read.
  if (operation.has(FI_READ)) operation.flags &= ~(FI_INJECT | FI_REMOTE_CQ_DATA);
  IoVector& buffer = operation.has(FI_READ) ? operation.result : operation.source;
  buffer.Assign(local);
  operation.size = buffer.size();
  return static_cast<Handle*>(ep)->endpoint->Access(operation);
}

template <uint64_t kFlags>
ssize_t TransferVector(fid_ep* ep, const iovec* iov, void**, size_t count, fi_addr_t peer,
                       uint64_t address, uint64_t key, void* context) {
  const uint64_t flags = kFlags | static_cast<Handle*>(ep)->send_flags;
  return Transfer(ep, flags, {iov, count}, 0, peer, address, key, context);
}

template <uint64_t kFlags, typename Pointer>
ssize_t TransferBuffer(fid_ep* ep, Pointer buffer, size_t size, void*, fi_addr_t peer,
                       uint64_t address, uint64_t key, void* context) {
  const iovec iov = {const_cast<void*>(buffer), size};
  return TransferVector<kFlags>(ep, &iov, nullptr, 1, peer, address, key, context);
}

template <uint64_t kFlags>
ssize_t TransferMessage(fid_ep* ep, const fi_msg_rma* message, uint64_t flags) {
  if ((flags & ~kRmaFlags) != 0) return -FI_EBADFLAGS;
  if (message->rma_iov_count > 1) return -FI_EINVAL;
  const std::span<const iovec> local(message->msg_iov, message->iov_count);
  const fi_rma_iov remote = message->rma_iov_count != 0 ? *message->rma_iov : fi_rma_iov{};
  size_t size = 0;
  for (const iovec& segment : local) size += segment.iov_len;
  if (size > remote.len) return -FI_EINVAL;
  return Transfer(ep, kFlags | flags, local, message->data, message->addr, remote.addr, remote.key,
                  message->context);
}

ssize_t WriteWithData(fid_ep* ep, const void* buffer, size_t size, void*, uint64_t data,
                      fi_addr_t peer, uint64_t address, uint64_t key, void* context) {
  const iovec iov = {const_cast<void*>(buffer), size};
  const uint64_t flags = FI_WRITE | FI_REMOTE_CQ_DATA | static_cast<Handle*>(ep)->send_flags;
  return Transfer(ep, flags, {&iov, 1}, data, peer, address, key, context);
}

template <uint64_t kFlags>
ssize_t InjectWrite(fid_ep* ep, const void* buffer, size_t size, uint64_t data, fi_addr_t peer,
                    uint64_t address, uint64_t key) {
  const iovec iov = {const_cast<void*>(buffer), size};
  return Transfer(ep, kFlags | FI_WRITE | FI_INJECT | kSilent, {&iov, 1}, data, peer, address, key,
                  nullptr);
}

}  // namespace

fi_ops_rma rma_calls = {
    .size = sizeof(fi_ops_rma),
    .read = TransferBuffer<FI_READ, void*>,
    .readv = TransferVector<FI_READ>,
    .readmsg = TransferMessage<FI_READ>,
    .write = TransferBuffer<FI_WRITE, const void*>,
    .writev = TransferVector<FI_WRITE>,
    .writemsg = TransferMessage<FI_WRITE>,
    .inject = [](fid_ep* ep, const void* buffer, size_t size, fi_addr_t peer, uint64_t address,
                 uint64_t key) { return InjectWrite<0>(ep, buffer, size, 0, peer, address, key); },
    .writedata = WriteWithData,
    .injectdata = InjectWrite<FI_REMOTE_CQ_DATA>,
};

}  // namespace xrcm::ofi
