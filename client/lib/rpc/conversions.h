// Encodes and decodes nanopb messages, and converts them to and from plain values. Any thread.
#ifndef CLIENT_LIB_RPC_CONVERSIONS_H_
#define CLIENT_LIB_RPC_CONVERSIONS_H_

#include <pb_decode.h>
#include <pb_encode.h>

#include <span>
#include <string>
#include <string_view>

#include "client/lib/rpc/messages.h"
#include "xrcm/v1/client.pb.h"

namespace xrcm::client::pb {

// The pointers in `message` are borrowed.
template <typename T>
std::string Encode(const T& message) {
  const pb_msgdesc_t* fields = nanopb::MessageDescriptor<T>::fields();
  size_t size = 0;
  pb_get_encoded_size(&size, fields, &message);
  std::string bytes(size, '\0');
  pb_ostream_t stream = pb_ostream_from_buffer(reinterpret_cast<pb_byte_t*>(bytes.data()), size);
  pb_encode(&stream, fields, &message);
  return bytes;
}

// Owns what decoding allocates.
template <typename T>
class Decoded {
 public:
  Decoded() = default;
  Decoded(const Decoded&) = delete;
  Decoded& operator=(const Decoded&) = delete;
  ~Decoded() { pb_release(fields(), &message_); }

  bool Parse(std::string_view bytes) {
    pb_release(fields(), &message_);
    pb_istream_t stream =
        pb_istream_from_buffer(reinterpret_cast<const pb_byte_t*>(bytes.data()), bytes.size());
    if (pb_decode(&stream, fields(), &message_)) return true;
    // nanopb has only this text to tell a lack of memory from a bad message.
    if (std::string_view(PB_GET_ERROR(&stream)) == "realloc failed") throw std::bad_alloc();
    return false;
  }
  const T& operator*() const { return message_; }
  const T* operator->() const { return &message_; }

 private:
  static const pb_msgdesc_t* fields() { return nanopb::MessageDescriptor<T>::fields(); }

  T message_{};
};

inline std::string Text(const char* text) { return text == nullptr ? "" : text; }
// nanopb's structs have no const, but encoding writes nothing.
inline char* Borrow(const std::string& text) { return const_cast<char*>(text.c_str()); }

xrcm_v1_ConnectionId From(const ConnectionId& id);
xrcm_v1_Destination From(const QueueName& name);
xrcm_v1_JobLabels From(const Launch& launch);
xrcm_v1_Patience From(const Timeouts& timeouts);
xrcm_v1_QpAttributes From(const ibv_qp_attr& attr);

Error To(const xrcm_v1_Error& error);
ConnectionId To(const xrcm_v1_ConnectionId& id);
LocalPort To(const xrcm_v1_Port& port);
Attached To(const xrcm_v1_Attached& attached);
ibv_qp_attr To(const xrcm_v1_QpAttributes& attributes);
Result<ResolvedQueue> To(const xrcm_v1_Resolved& resolved);
Result<Grant> To(const xrcm_v1_Connected& connected);

}  // namespace xrcm::client::pb

#endif  // CLIENT_LIB_RPC_CONVERSIONS_H_
