// Ids, ports and event channels.

#include <arpa/inet.h>
#include <gtest/gtest.h>

#include <atomic>
#include <thread>

#include "tests/conformance/cm_rig.h"

namespace conformance {
namespace {

class Ids : public testing::Test {
 protected:
  int Bind(const char* ip, uint16_t port, rdma_port_space space = RDMA_PS_TCP) {
    return Errno(rdma_bind_addr(side_.NewId(space), Socket(ip, port).get()));
  }

  // Returns once the event can be read.
  rdma_cm_id* WithUnreadEvent() {
    rdma_cm_id* id = side_.NewId();
    Require(rdma_resolve_addr(id, nullptr, Socket(OwnIp(), 1).get(), 1000) == 0 &&
                Readable(side_.channel->fd, kDeadline),
            "rdma_resolve_addr");
    return id;
  }

  Side other_;
  Side side_;
};

TEST_F(Ids, APortsAddressBindsToItsDeviceAndAWildcardToNone) {
  rdma_cm_id* id = side_.Listen(OwnIp());
  ASSERT_NE(id->verbs, nullptr);
  EXPECT_EQ(id->pd->context, id->verbs);
  EXPECT_EQ(id->port_num, 1);
  EXPECT_GE(PortOf(id), 32768);
  EXPECT_EQ(side_.Listen("0.0.0.0")->verbs, nullptr);
  EXPECT_EQ(side_.Listen("127.0.0.1")->verbs, nullptr);
}

TEST_F(Ids, AForeignAddressCannotBeBound) { EXPECT_EQ(Bind("198.51.100.9", 0), EADDRNOTAVAIL); }

TEST_F(Ids, APortHasOneOwnerInEachPortSpace) {
  rdma_cm_id* owner = side_.Listen(OwnIp());
  const uint16_t port = PortOf(owner);
  EXPECT_EQ(Bind(OwnIp(), port), EADDRINUSE);
  EXPECT_EQ(Bind("0.0.0.0", port), EADDRNOTAVAIL);
  EXPECT_EQ(Bind(OwnIp(), port, RDMA_PS_UDP), 0);
  side_.Destroy(owner);
  EXPECT_EQ(Bind(OwnIp(), port), 0);
}

TEST_F(Ids, IdsThatShareAPortCannotListen) {
  int yes = 1;
  uint16_t port = 0;
  rdma_cm_id* id = nullptr;
  for (int count = 0; count < 2; ++count) {
    id = side_.NewId();
    ASSERT_EQ(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &yes, sizeof(yes)), 0);
    ASSERT_EQ(rdma_bind_addr(id, Socket(OwnIp(), port).get()), 0);
    port = PortOf(id);
  }
  EXPECT_EQ(Errno(rdma_listen(id, 0)), EADDRINUSE);
}

TEST_F(Ids, ListeningBindsAnIdThatHasNoPort) {
  rdma_cm_id* id = side_.NewId();
  ASSERT_EQ(rdma_listen(id, 0), 0);
  EXPECT_NE(PortOf(id), 0);
}

TEST_F(Ids, ACallOutOfTurnIsRefused) {
  rdma_conn_param offer = Offer({}, 1);
  rdma_cm_id* listener = side_.Listen(OwnIp());
  EXPECT_EQ(Errno(rdma_bind_addr(listener, Socket(OwnIp(), 0).get())), EINVAL);
  EXPECT_EQ(Errno(rdma_listen(listener, 0)), EINVAL);
  EXPECT_EQ(Errno(rdma_connect(listener, &offer)), EINVAL);
  rdma_cm_id* id = side_.Reach(OwnIp(), PortOf(listener));
  EXPECT_EQ(Errno(rdma_resolve_route(id, 1000)), EINVAL);
  EXPECT_EQ(Errno(rdma_listen(id, 0)), EINVAL);
  EXPECT_EQ(Errno(rdma_accept(id, &offer)), EINVAL);
  EXPECT_EQ(Errno(rdma_reject(id, nullptr, 0)), EINVAL);
  EXPECT_EQ(Errno(rdma_establish(id)), EINVAL);
  EXPECT_EQ(Errno(rdma_disconnect(id)), EINVAL);
}

TEST_F(Ids, AChannelThatDoesNotBlockGivesEagain) {
  ASSERT_EQ(fcntl(side_.channel->fd, F_SETFL, O_NONBLOCK), 0);
  rdma_cm_event* event;
  EXPECT_EQ(Errno(rdma_get_cm_event(side_.channel, &event)), EAGAIN);
}

TEST_F(Ids, DestroyingAnIdTakesBackOnlyItsUnreadEvents) {
  rdma_cm_id* doomed = WithUnreadEvent();
  rdma_cm_id* kept = WithUnreadEvent();
  side_.Destroy(doomed);
  EXPECT_EQ(side_.Expect(RDMA_CM_EVENT_ADDR_RESOLVED).id, kept);
  EXPECT_TRUE(side_.Quiet());
}

TEST_F(Ids, DestroyingAnIdWaitsUntilItsEventsAreAcknowledged) {
  rdma_cm_id* id = WithUnreadEvent();
  rdma_cm_event* event;
  ASSERT_EQ(rdma_get_cm_event(side_.channel, &event), 0);
  std::atomic<bool> destroyed = false;
  const std::jthread destroyer([&] {
    side_.Destroy(id);
    destroyed = true;
  });
  EXPECT_TRUE(other_.Quiet());
  EXPECT_FALSE(destroyed);
  rdma_ack_cm_event(event);
  WaitUntil([&] { return destroyed.load(); }, "the id is destroyed");
}

TEST_F(Ids, MigratingTakesTheUnreadEventsAlong) {
  rdma_cm_id* id = WithUnreadEvent();
  ASSERT_EQ(rdma_migrate_id(id, other_.channel), 0);
  EXPECT_TRUE(side_.Quiet());
  EXPECT_EQ(other_.Expect(RDMA_CM_EVENT_ADDR_RESOLVED).id, id);
  ASSERT_EQ(rdma_resolve_route(id, 1000), 0);
  EXPECT_EQ(other_.Expect(RDMA_CM_EVENT_ROUTE_RESOLVED).id, id);
}

TEST_F(Ids, AnIdWithoutAChannelHasItsAnswerOnReturn) {
  rdma_cm_id* id = side_.NewId();
  ASSERT_EQ(rdma_migrate_id(id, nullptr), 0);
  EXPECT_EQ(Errno(rdma_migrate_id(id, nullptr)), EINVAL);
  ASSERT_EQ(rdma_resolve_addr(id, nullptr, Socket(OwnIp(), 1).get(), 1000), 0);
  ASSERT_EQ(rdma_resolve_route(id, 1000), 0);
  EXPECT_EQ(id->event->event, RDMA_CM_EVENT_ROUTE_RESOLVED);
  EXPECT_EQ(Errno(rdma_connect(WithQp(id), nullptr)), ECONNREFUSED);
}

TEST_F(Ids, GetaddrinfoFillsTheSourceOfAListenerAndTheDestinationOfACaller) {
  for (const int flags : {0, RAI_PASSIVE}) {
    const rdma_addrinfo hints = {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP};
    rdma_addrinfo* info;
    ASSERT_EQ(rdma_getaddrinfo(OwnIp(), "7471", &hints, &info), 0);
    EXPECT_EQ(flags != 0 ? info->ai_dst_addr : info->ai_src_addr, nullptr);
    const auto& address =
        *reinterpret_cast<sockaddr_in*>(flags != 0 ? info->ai_src_addr : info->ai_dst_addr);
    EXPECT_STREQ(inet_ntoa(address.sin_addr), OwnIp());
    EXPECT_EQ(ntohs(address.sin_port), 7471);
    EXPECT_EQ(info->ai_qp_type, IBV_QPT_RC);
    rdma_freeaddrinfo(info);
  }
}

}  // namespace
}  // namespace conformance
