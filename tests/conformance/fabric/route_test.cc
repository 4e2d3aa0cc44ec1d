// librdmacm's address and route calls, and the ports' interfaces.

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netpacket/packet.h>
#include <rdma/rdma_cma.h>

#include <cstring>

#include "tests/conformance/fabric/fixture.h"

namespace conformance {
namespace {

class Routes : public OnEachLink {
 protected:
  ~Routes() override {
    for (rdma_cm_id* id : ids_) rdma_destroy_id(id);
    if (channel_ != nullptr) rdma_destroy_event_channel(channel_);
  }

  // From n0. Gives the last event and its status.
  std::pair<rdma_cm_event_type, int> Resolve(const char* ip) {
    Enter(0);
    if (channel_ == nullptr) channel_ = Require(rdma_create_event_channel(), "create a channel");
    sockaddr_in to = {AF_INET, 0, {inet_addr(ip)}};
    Require(rdma_create_id(channel_, &ids_.emplace_back(), nullptr, RDMA_PS_TCP) == 0 &&
                rdma_resolve_addr(id(), nullptr, reinterpret_cast<sockaddr*>(&to), 1000) == 0,
            "rdma_resolve_addr");
    if (const auto event = Take(); event.first != RDMA_CM_EVENT_ADDR_RESOLVED) return event;
    Require(rdma_resolve_route(id(), 1000) == 0, "rdma_resolve_route");
    return Take();
  }

  rdma_cm_id* id() const { return ids_.back(); }

  static constexpr std::pair kResolved = {RDMA_CM_EVENT_ROUTE_RESOLVED, 0};

 private:
  std::pair<rdma_cm_event_type, int> Take() {
    rdma_cm_event* event;
    Require(Readable(channel_->fd, kDeadline) && rdma_get_cm_event(channel_, &event) == 0,
            "rdma_get_cm_event");
    const std::pair result(event->event, event->status);
    rdma_ack_cm_event(event);
    return result;
  }

  rdma_event_channel* channel_ = nullptr;
  std::vector<rdma_cm_id*> ids_;
};

INSTANTIATE_TEST_SUITE_P(, Routes, kLinks, LinkName);

TEST_P(Routes, ThePathRecordLeadsToThePeerOnItsRail) {
  spec_.rails = 2;
  spec_.nodes[1].mtu = 1024;
  ASSERT_EQ(Resolve("10.1.0.2"), kResolved);
  EXPECT_STREQ(id()->verbs->device->name, "softhca1");
  const ibv_sa_path_rec& path = *id()->route.path_rec;
  EXPECT_EQ(path.pkey, 0xffff);
  // RoCE has no subnet manager to ask about the peer.
  EXPECT_EQ(path.mtu, roce() ? IBV_MTU_4096 : IBV_MTU_1024);

  Link link(On(0, 1), On(1, 1), kXrc);
  link.Connect([&](ibv_qp_attr& attr) {
    attr.ah_attr.dlid = ntohs(path.dlid);
    attr.ah_attr.grh.dgid = path.dgid;
    attr.ah_attr.is_global = 1;
  });
  EXPECT_EQ(link.Run(kWrite), IBV_WC_SUCCESS);
}

TEST_P(Routes, AFurtherAddressStandsForItsNode) {
  spec_.nodes[1].addresses = {"192.0.2.7"};
  ASSERT_EQ(Resolve("192.0.2.7"), kResolved);
  ibv_gid theirs;
  ASSERT_EQ(ibv_query_gid(On(1).context, 1, roce() ? 3 : 0, &theirs), 0);
  EXPECT_EQ(std::memcmp(&id()->route.path_rec->dgid, &theirs, sizeof(theirs)), 0);
}

TEST_P(Routes, AnUnknownOrUnreachableAddressTimesOut) {
  EXPECT_EQ(Resolve("10.0.0.9"), std::pair(RDMA_CM_EVENT_ADDR_ERROR, -ETIMEDOUT));
  control().SetCut("n1", 0, true);
  EXPECT_EQ(Resolve("10.0.0.2"), std::pair(RDMA_CM_EVENT_ADDR_ERROR, -ETIMEDOUT));
}

TEST_P(Routes, NothingResolvesWithoutIp) {
  spec_.ip = false;
  EXPECT_EQ(Resolve("10.0.0.2"), std::pair(RDMA_CM_EVENT_ADDR_ERROR, -ENODEV));
}

TEST_P(Routes, APortHasAnInterfaceWhoseAddressOnInfiniBandEndsInTheGid) {
  ibv_gid gid;
  ASSERT_EQ(ibv_query_gid(On(1).context, 1, 0, &gid), 0);
  ifaddrs* list;
  ASSERT_EQ(getifaddrs(&list), 0);
  std::string found;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    if (std::strcmp(entry->ifa_name, roce() ? "softeth0" : "softib0") != 0) continue;
    if (entry->ifa_addr->sa_family == AF_INET) {
      found += inet_ntoa(reinterpret_cast<sockaddr_in*>(entry->ifa_addr)->sin_addr);
    } else {
      const char* link = reinterpret_cast<char*>(entry->ifa_addr) + offsetof(sockaddr_ll, sll_addr);
      if (std::memcmp(link + 4, &gid, sizeof(gid)) == 0) found += "gid ";
    }
  }
  freeifaddrs(list);
  EXPECT_EQ(found, roce() ? "10.0.0.2" : "gid 10.0.0.2");
}

}  // namespace
}  // namespace conformance
