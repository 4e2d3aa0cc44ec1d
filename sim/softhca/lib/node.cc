#include "sim/softhca/lib/node.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <span>

namespace softhca {
namespace {

// What a process knows of one broker's fabric.
struct KnownFabric {
  void* base = MAP_FAILED;
  std::map<std::string, Node> nodes;
};

Node* FindNode(KnownFabric& known, const char* socket_path, const std::string& name) {
  if (const auto found = known.nodes.find(name); found != known.nodes.end()) return &found->second;
  const Arena arena(known.base);
  FabricRecord& fabric = arena.fabric();
  for (NodeRecord& record : std::span(fabric.nodes, fabric.node_count)) {
    if (name != record.name) continue;
    Node& node = known.nodes.emplace(name, Node{socket_path, arena, &record}).first->second;
    node.devices.resize(fabric.rails);
    for (int rail = 0; Device & device : node.devices) {
      device.node_type = IBV_NODE_CA;
      device.transport_type = IBV_TRANSPORT_IB;
      std::snprintf(device.name, sizeof(device.name), "softhca%d", rail);
      std::snprintf(device.dev_name, sizeof(device.dev_name), "uverbs%d", rail);
      std::snprintf(device.ibdev_path, sizeof(device.ibdev_path), "%s",
                    SysfsPath(SysfsDirectory(socket_path), record, rail).c_str());
      device.node = &node;
      device.record = &record.devices[rail++];
    }
    return &node;
  }
  return nullptr;
}

}  // namespace

Node* Node::Current(std::string* problem) {
  const char* path = std::getenv(kSocketVariable);
  if (path == nullptr || *path == '\0') return NullWith(0);
  const auto fail = [problem](int error, const std::string& text) {
    *problem = text;
    return NullWith(error);
  };

  Fd memory;
  const Fd socket = Connect(path);
  const int error = socket ? Exchange(socket.get(), {Op::kMapArena}, -1, &memory).error : errno;
  if (error == EPROTO) return fail(error, "this library and the broker are of different releases");
  struct stat status;
  if (error != 0 || fstat(memory.get(), &status) != 0) {
    return fail(error != 0 ? error : EIO, std::string("cannot reach the broker at ") + path + ": " +
                                              std::strerror(error) + ". Is the cluster still up?");
  }

  // Never destroyed: other threads may be in the library while the process exits.
  static std::mutex mutex;
  static auto& fabrics = *new std::map<ino_t, KnownFabric>;
  const std::lock_guard lock(mutex);
  KnownFabric& known = fabrics[status.st_ino];
  if (known.base == MAP_FAILED) {
    known.base = mmap(nullptr, kArenaBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE,
                      memory.get(), 0);
    if (known.base == MAP_FAILED) {
      return fail(ENOMEM, "cannot map 32 GiB of address space. Is `ulimit -v` set?");
    }
    madvise(known.base, kArenaBytes, MADV_DONTDUMP);
  }
  const char* name = std::getenv(kNodeVariable);
  Node* node = FindNode(known, path, name != nullptr ? name : "");
  return node != nullptr
             ? node
             : fail(ENODEV, std::string(kNodeVariable) + " names no node of the fabric");
}

std::vector<Device*> Node::PresentDevices() {
  std::vector<Device*> present;
  for (Device& device : devices) {
    if (device.record->present) present.push_back(&device);
  }
  return present;
}

Reply Node::Ask(const Request& request) const {
  const Fd socket = Connect(socket_path);
  return socket ? Exchange(socket.get(), request) : Reply{.error = EIO};
}

void Warn(const char* format, ...) {
  const int saved = errno;
  char text[512];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text, sizeof(text), format, arguments);
  va_end(arguments);
  std::fprintf(stderr, "softhca: %s\n", text);
  errno = saved;
}

}  // namespace softhca
