// The contexts that librdmacm opens for itself. Any thread may call these.

#include <fcntl.h>

#include <map>
#include <tuple>

#include "sim/softhca/lib/cm.h"

namespace softhca {
namespace {

std::mutex cm_devices_mutex;

// A device that has been removed and added again is another device. The caller holds the mutex.
CmDevice* SharedDevice(Device& device) {
  static auto& devices = *new std::map<std::tuple<pid_t, Device*, uint32_t>, CmDevice>;
  CmDevice& shared = devices[{getpid(), &device, device.record->generation.load()}];
  if (shared.verbs == nullptr) shared = {device.record, ibv_open_device(&device)};
  return shared.verbs != nullptr ? &shared : nullptr;
}

}  // namespace

Node* NodeWithDevice() {
  std::string problem;
  Node* node = Node::Current(&problem);
  if (!problem.empty()) Warn("%s", problem.c_str());
  return node != nullptr && !node->PresentDevices().empty() ? node : NullWith(ENODEV);
}

int AttachDevice(CmId& id, int rail) {
  if (!id.node->devices[rail].record->present) return ENODEV;
  const std::lock_guard lock(cm_devices_mutex);
  CmDevice* device = SharedDevice(id.node->devices[rail]);
  if (device == nullptr) return errno;
  if (device->users == 0) device->pd = ibv_alloc_pd(device->verbs);
  if (device->pd == nullptr) return ENOMEM;
  ++device->users;
  id.device = device;
  id.verbs = device->verbs;
  id.pd = device->pd;
  id.port_num = kPort;
  return 0;
}

void DetachDevice(CmId& id) {
  CmDevice* device = std::exchange(id.device, nullptr);
  if (device == nullptr) return;
  id.verbs = nullptr;
  id.pd = nullptr;
  const std::lock_guard lock(cm_devices_mutex);
  if (--device->users != 0) return;
  ibv_dealloc_pd(std::exchange(device->pd, nullptr));
  if (device->xrcd != nullptr) ibv_close_xrcd(std::exchange(device->xrcd, nullptr));
}

ibv_xrcd* DefaultDomain(CmDevice& device) {
  const std::lock_guard lock(cm_devices_mutex);
  ibv_xrcd_init_attr attr = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};
  if (device.xrcd == nullptr) device.xrcd = ibv_open_xrcd(device.verbs, &attr);
  return device.xrcd;
}

extern "C" {

ibv_context** rdma_get_devices(int* count) {
  if (count != nullptr) *count = 0;
  Node* node = NodeWithDevice();
  if (node == nullptr) return nullptr;
  auto* list = new ibv_context*[kMaxRails + 1]();
  int found = 0;
  const std::lock_guard lock(cm_devices_mutex);
  for (Device* device : node->PresentDevices()) {
    if (const CmDevice* shared = SharedDevice(*device)) list[found++] = shared->verbs;
  }
  if (count != nullptr) *count = found;
  return list;
}

void rdma_free_devices(ibv_context** list) { delete[] list; }

}  // extern "C"
}  // namespace softhca
