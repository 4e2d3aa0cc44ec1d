#include <algorithm>
#include <array>

#include "provider/api/endpoint.h"
#include "provider/api/rma_calls.h"
#include "provider/protocol/rma_packets.h"

namespace xrcm::ofi {
namespace {

// The three families of calls.
enum class Form { kBase, kFetch, kCompare };

using Elements = std::span<const fi_ioc>;

// How many elements one call may have, or 0 if it cannot do this atomic.
size_t MostElements(Form form, Atomic atomic) {
  const size_t element = atomic.ElementSize();
  if (element == 0 || atomic.compares() != (form == Form::kCompare)) return 0;
  if (form == Form::kBase && !atomic.has_operands()) return 0;
  return kMaxServedSize / element / (atomic.compares() ? 2 : 1);
}

// The sum stops growing far above any limit, so that it cannot wrap.
size_t CountElements(Elements elements) {
  size_t count = 0;
  for (const fi_ioc& part : elements) count += std::min(part.count, kMaxServedSize + 1);
  return count;
}

// The first `size` bytes.
IoVector BytesOf(Elements elements, size_t element_size, size_t size) {
  iovec segments[kMaxSegments];
  for (size_t i = 0; i < elements.size(); ++i) {
    segments[i] = {elements[i].addr, std::min(elements[i].count, kMaxServedSize) * element_size};
  }
  IoVector bytes;
  bytes.Assign({segments, elements.size()});
  return bytes.Slice(0, size);
}

ssize_t StartAtomic(fid_ep* ep, Form form, const fi_msg_atomic& message, Elements compare,
                    Elements result, uint64_t flags) {
  if ((flags & ~(kRmaFlags | kSilent)) != 0) return -FI_EBADFLAGS;
  const Atomic atomic = {message.datatype, message.op};
  const size_t most = MostElements(form, atomic);
  if (most == 0) return -FI_EOPNOTSUPP;
  // An atomic read has no operands, and may pass none.
  const Elements operands(message.msg_iov, atomic.has_operands() ? message.iov_count : 0);
  if (std::max({operands.size(), compare.size(), result.size()}) > kMaxSegments ||
      message.rma_iov_count != 1) {
    return -FI_EINVAL;
  }
  const size_t count = CountElements(atomic.has_operands() ? operands : result);
  if (count > most) return -FI_EMSGSIZE;
  if (count > message.rma_iov->count || (form != Form::kBase && count > CountElements(result)) ||
      (form == Form::kCompare && count > CountElements(compare))) {
    return -FI_EINVAL;
  }
  const size_t element = atomic.ElementSize();
  const size_t size = count * element;
  RmaOperation operation = {.flags = flags | FI_ATOMIC | (form == Form::kBase ? FI_WRITE : FI_READ),
                            .peer = message.addr,
                            .context = message.context,
                            .data = message.data,
                            .key = message.rma_iov->key,
                            .address = message.rma_iov->addr,
                            .size = size,
                            .source = BytesOf(operands, element, size),
                            .compare = BytesOf(compare, element, size),
                            .result = BytesOf(result, element, size),
                            .atomic = atomic};
  return static_cast<Handle*>(ep)->endpoint->Access(operation);
}

// What the calls without a fi_msg_atomic have in common.
struct AtomicCall {
  fid_ep* ep;
  fi_addr_t peer;
  uint64_t address;
  uint64_t key;
  fi_datatype datatype;
  fi_op op;
  void* context;

  ssize_t Start(Form form, Elements operands, Elements compare = {}, Elements result = {}) const {
    return StartWithFlags(form, operands, compare, result, static_cast<Handle*>(ep)->send_flags);
  }
  ssize_t StartWithFlags(Form form, Elements operands, Elements compare, Elements result,
                         uint64_t flags) const {
    const fi_rma_ioc remote = {address, SIZE_MAX, key};
    return StartAtomic(
        ep, form,
        {operands.data(), nullptr, operands.size(), peer, &remote, 1, datatype, op, context},
        compare, result, flags);
  }
};

std::array<fi_ioc, 1> OnePart(const void* buffer, size_t count) {
  return {{{const_cast<void*>(buffer), count}}};
}

template <Form kForm>
int CheckValid(fid_ep*, fi_datatype datatype, fi_op op, size_t* count) {
  const size_t most = MostElements(kForm, {datatype, op});
  if (count != nullptr) *count = most;
  return most != 0 ? 0 : -FI_EOPNOTSUPP;
}

}  // namespace

fi_ops_atomic atomic_calls = {
    .size = sizeof(fi_ops_atomic),
    .write =
        [](fid_ep* ep, const void* buffer, size_t count, void*, fi_addr_t peer, uint64_t address,
           uint64_t key, fi_datatype datatype, fi_op op, void* context) {
          return AtomicCall{ep, peer, address, key, datatype, op, context}.Start(
              Form::kBase, OnePart(buffer, count));
        },
    .writev =
        [](fid_ep* ep, const fi_ioc* parts, void**, size_t count, fi_addr_t peer, uint64_t address,
           uint64_t key, fi_datatype datatype, fi_op op, void* context) {
          return AtomicCall{ep, peer, address, key, datatype, op, context}.Start(Form::kBase,
                                                                                 {parts, count});
        },
    .writemsg =
        [](fid_ep* ep, const fi_msg_atomic* message, uint64_t flags) {
          return StartAtomic(ep, Form::kBase, *message, {}, {}, flags);
        },
    .inject =
        [](fid_ep* ep, const void* buffer, size_t count, fi_addr_t peer, uint64_t address,
           uint64_t key, fi_datatype datatype, fi_op op) {
          return AtomicCall{ep, peer, address, key, datatype, op, nullptr}.StartWithFlags(
              Form::kBase, OnePart(buffer, count), {}, {}, FI_INJECT | kSilent);
        },
    .readwrite =
        [](fid_ep* ep, const void* buffer, size_t count, void*, void* result, void*, fi_addr_t peer,
           uint64_t address, uint64_t key, fi_datatype datatype, fi_op op, void* context) {
          return AtomicCall{ep, peer, address, key, datatype, op, context}.Start(
              Form::kFetch, OnePart(buffer, count), {}, OnePart(result, count));
        },
    .readwritev =
        [](fid_ep* ep, const fi_ioc* parts, void**, size_t count, fi_ioc* result, void**,
           size_t result_count, fi_addr_t peer, uint64_t address, uint64_t key,
           fi_datatype datatype, fi_op op, void* context) {
          return AtomicCall{ep, peer, address, key, datatype, op, context}.Start(
              Form::kFetch, {parts, count}, {}, {result, result_count});
        },
    .readwritemsg =
        [](fid_ep* ep, const fi_msg_atomic* message, fi_ioc* result, void**, size_t result_count,
           uint64_t flags) {
          return StartAtomic(ep, Form::kFetch, *message, {}, {result, result_count}, flags);
        },
    .compwrite =
        [](fid_ep* ep, const void* buffer, size_t count, void*, const void* compare, void*,
           void* result, void*, fi_addr_t peer, uint64_t address, uint64_t key,
           fi_datatype datatype, fi_op op, void* context) {
          return AtomicCall{ep, peer, address, key, datatype, op, context}.Start(
              Form::kCompare, OnePart(buffer, count), OnePart(compare, count),
              OnePart(result, count));
        },
    .compwritev =
        [](fid_ep* ep, const fi_ioc* parts, void**, size_t count, const fi_ioc* compare, void**,
           size_t compare_count, fi_ioc* result, void**, size_t result_count, fi_addr_t peer,
           uint64_t address, uint64_t key, fi_datatype datatype, fi_op op, void* context) {
          return AtomicCall{ep, peer, address, key, datatype, op, context}.Start(
              Form::kCompare, {parts, count}, {compare, compare_count}, {result, result_count});
        },
    .compwritemsg =
        [](fid_ep* ep, const fi_msg_atomic* message, const fi_ioc* compare, void**,
           size_t compare_count, fi_ioc* result, void**, size_t result_count, uint64_t flags) {
          return StartAtomic(ep, Form::kCompare, *message, {compare, compare_count},
                             {result, result_count}, flags);
        },
    .writevalid = CheckValid<Form::kBase>,
    .readwritevalid = CheckValid<Form::kFetch>,
    .compwritevalid = CheckValid<Form::kCompare>,
};

int QueryAtomic(fid_domain*, fi_datatype datatype, fi_op op, fi_atomic_attr* attr, uint64_t flags) {
  if ((flags & FI_TAGGED) != 0) return -FI_EOPNOTSUPP;
  if (flags != 0 && flags != FI_FETCH_ATOMIC && flags != FI_COMPARE_ATOMIC) return -FI_EBADFLAGS;
  Form form = flags == FI_FETCH_ATOMIC ? Form::kFetch : Form::kBase;
  if (flags == FI_COMPARE_ATOMIC) form = Form::kCompare;
  const Atomic atomic = {datatype, op};
  const size_t most = MostElements(form, atomic);
  if (most == 0) return -FI_EOPNOTSUPP;
  if (attr != nullptr) *attr = {most, atomic.ElementSize()};
  return 0;
}

}  // namespace xrcm::ofi
