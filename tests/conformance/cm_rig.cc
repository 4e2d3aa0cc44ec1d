#include "tests/conformance/cm_rig.h"

#include <arpa/inet.h>

#include <cstdlib>

namespace conformance {

Socket::Socket(const char* ip, uint16_t port) : address{AF_INET, htons(port), {inet_addr(ip)}} {}

const char* OwnIp() {
  return Require(std::getenv("CONFORMANCE_ADDRESS"), "read the device's IP in CONFORMANCE_ADDRESS");
}

rdma_conn_param Offer(const std::string& data, uint32_t qpn) {
  return {.private_data = data.empty() ? nullptr : data.data(),
          .private_data_len = static_cast<uint8_t>(data.size()),
          .responder_resources = 1,
          .initiator_depth = 1,
          .retry_count = 7,
          .rnr_retry_count = 7,
          .qp_num = qpn};
}

Side::Side() : channel(Require(rdma_create_event_channel(), "rdma_create_event_channel")) {}

Side::~Side() {
  while (!ids_.empty()) Destroy(ids_.back());
  rdma_destroy_event_channel(channel);
}

rdma_cm_id* Side::NewId(rdma_port_space space) {
  rdma_cm_id* id;
  Require(rdma_create_id(channel, &id, this, space) == 0, "rdma_create_id");
  return ids_.emplace_back(id);
}

rdma_cm_id* Side::Listen(const char* ip, rdma_port_space space, int backlog) {
  rdma_cm_id* id = NewId(space);
  Require(rdma_bind_addr(id, Socket(ip, 0).get()) == 0 && rdma_listen(id, backlog) == 0, "listen");
  return id;
}

rdma_cm_id* Side::Reach(const char* ip, uint16_t port, rdma_port_space space) {
  const int timeout = static_cast<int>(kDeadline.count());
  rdma_cm_id* id = NewId(space);
  Require(rdma_resolve_addr(id, nullptr, Socket(ip, port).get(), timeout) == 0, "resolve");
  Expect(RDMA_CM_EVENT_ADDR_RESOLVED);
  Require(rdma_resolve_route(id, timeout) == 0, "rdma_resolve_route");
  Expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
  return id;
}

void Side::Destroy(rdma_cm_id* id) {
  std::erase(ids_, id);
  rdma_destroy_ep(id);
}

CmEvent Side::Expect(rdma_cm_event_type type) {
  rdma_cm_event* event;
  Require(Readable(channel->fd, kDeadline) && rdma_get_cm_event(channel, &event) == 0,
          std::string("wait for ") + rdma_event_str(type));
  CmEvent copy = {*event};
  if (const auto* data = static_cast<const char*>(event->param.conn.private_data)) {
    copy.data.assign(data, event->param.conn.private_data_len);
  }
  if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST) ids_.push_back(event->id);
  rdma_ack_cm_event(event);
  Require(copy.event == type, std::string("get ") + rdma_event_str(type) + " and not " +
                                  rdma_event_str(copy.event) + " " + std::to_string(copy.status));
  return copy;
}

rdma_cm_id* WithQp(rdma_cm_id* id) {
  ibv_qp_init_attr init = {.cap = {4, 4, 1, 1, 0}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
  Require(rdma_create_qp(id, nullptr, &init) == 0, "rdma_create_qp");
  return id;
}

Connection::Connection(Side& client, Side& server, const char* ip, rdma_conn_param request,
                       rdma_conn_param reply)
    : caller(WithQp(client.Reach(ip, PortOf(server.Listen(ip))))) {
  Require(rdma_connect(caller, &request) == 0, "rdma_connect");
  callee = WithQp(server.Expect(RDMA_CM_EVENT_CONNECT_REQUEST).id);
  Require(rdma_accept(callee, &reply) == 0, "rdma_accept");
  client.Expect(RDMA_CM_EVENT_ESTABLISHED);
  server.Expect(RDMA_CM_EVENT_ESTABLISHED);
}

}  // namespace conformance
