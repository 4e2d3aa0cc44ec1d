#include "daemon/core/proto_convert.h"

#include <cerrno>

#include "base/escape.h"

namespace xrcm::daemon {

v1::Error ToProto(const Error& error) {
  v1::Error message;
  message.set_code(error.code);
  message.set_message(error.message);
  return message;
}

v1::DomainKey ToProto(const DomainKey& key) {
  v1::DomainKey message;
  message.set_uid(key.uid);
  message.set_name(key.name);
  message.set_rail(key.rail);
  return message;
}

v1::QueueKey ToProto(QueueKey key) {
  v1::QueueKey message;
  message.set_rank(key.rank);
  message.set_index(key.index);
  return message;
}

Error FromProto(const v1::Error& error) {
  return {error.code() > 0 ? error.code() : EPROTO, Printable(error.message().substr(0, 2048))};
}

DomainKey FromProto(const v1::DomainKey& key) { return {key.uid(), key.name(), key.rail()}; }

QueueKey FromProto(const v1::QueueKey& key) { return {key.rank(), key.index()}; }

v1::Error ItemErrors::Convert(const Error& error) {
  bytes_ += error.message.size();
  return ToProto(bytes_ <= (1 << 20) ? error : Error{error.code, "as for earlier items"});
}

}  // namespace xrcm::daemon
