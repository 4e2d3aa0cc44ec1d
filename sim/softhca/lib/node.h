// The simulated node that the environment puts this process on, and its devices. Nodes are never
// freed or changed, and any thread may use them.

#ifndef SIM_SOFTHCA_LIB_NODE_H_
#define SIM_SOFTHCA_LIB_NODE_H_

#include <infiniband/verbs.h>

#include <cerrno>
#include <cstddef>
#include <string>
#include <vector>

#include "sim/softhca/common/wire.h"

namespace softhca {

struct Node;

struct Device : ibv_device {
  const Node* node;
  DeviceRecord* record;
};

struct Node {
  // Null with errno 0 outside a fabric. Null with another errno if the broker or the node cannot be
  // found, and then `problem` says so.
  static Node* Current(std::string* problem);

  std::vector<Device*> PresentDevices();

  // One request on a connection of its own.
  Reply Ask(const Request& request) const;

  std::string socket_path;
  Arena arena;
  NodeRecord* record;
  std::vector<Device> devices;  // By rail, present or not.
};

// Tells the user, on standard error, what an errno or a status cannot.
[[gnu::format(printf, 1, 2)]] void Warn(const char* format, ...);

// The failure of a verb that gives a pointer.
inline std::nullptr_t NullWith(int error) {
  errno = error;
  return nullptr;
}

// The result of a verb that gives 0 or an errno. libibverbs sets errno as well.
inline int Result(int error) {
  if (error != 0) errno = error;
  return error;
}

// The result of a call that gives 0 or -1.
inline int MinusOneIf(int error) { return Result(error) != 0 ? -1 : 0; }

}  // namespace softhca

#endif  // SIM_SOFTHCA_LIB_NODE_H_
