// Commands for queues, endpoints, destinations and single requests.
#include <arpa/inet.h>

#include "tests/cluster/rank/rank.h"

namespace xrcm::rank {
namespace {

constexpr size_t kOutboxBytes = 1 << 20;
constexpr size_t kExposedBytes = 4096;
// Above every receive's, and in need of all 64 bits.
constexpr uint64_t kFirstRequestId = uint64_t{1} << 63;

Queue& QueueOf(const Json& in) { return Pick(state().queues, in, "queue"); }
xrcm_endpoint*& EndpointOf(const Json& in) { return Pick(state().endpoints, in, "endpoint"); }
xrcm_destination*& DestinationOf(const Json& in) {
  return Pick(state().destinations, in, "destination");
}
xrcm_endpoint_options OptionsOf(xrcm_endpoint* endpoint) {
  xrcm_endpoint_options options{.size = sizeof options};
  Check(xrcm_query_endpoint(endpoint, &options));
  return options;
}

ibv_cq* CqOf(const Json& in) {
  if (in.contains("cq_of_endpoint"))
    return OptionsOf(state().endpoints.at(in.at("cq_of_endpoint"))).cq;
  return in.contains("cq") ? state().cqs.at(in.at("cq")) : nullptr;
}

char* BytesOf(const ibv_sge& place) { return reinterpret_cast<char*>(place.addr); }

void PostBuffer(size_t index) {
  Buffer& buffer = state().buffers.at(index);
  ibv_recv_wr wr{index, nullptr, &buffer.place, 1};
  Check(xrcm_post_receive(state().queues[buffer.queue].handle, &wr, nullptr));
}

void PostReceives(const Json& in) {
  const size_t count = in.value("receives", 64U);
  const uint32_t size = in.value("size", 256U);
  if (count == 0) return;
  const ibv_mr* mr = Register(count * size, IBV_ACCESS_LOCAL_WRITE).mr;
  for (size_t i = 0; i < count; ++i) {
    state().buffers.push_back({in.value("queue", state().queues.size() - 1),
                               {reinterpret_cast<uintptr_t>(mr->addr) + i * size, size, mr->lkey}});
    PostBuffer(state().buffers.size() - 1);
  }
}

Json CreateQueue(const Json& in) {
  const xrcm_queue_options options{sizeof options, in.value("depth", 0U), in.value("max_sge", 0U),
                                   CqOf(in)};
  xrcm_queue* queue = nullptr;
  Check(xrcm_create_queue(state().domain, &options, &queue));
  state().queues.push_back({queue, xrcm_queue_cq(queue)});
  PostReceives(in);
  return {{"queue", state().queues.size() - 1}, {"srqn", xrcm_queue_srqn(queue)}};
}

Json Publish(const Json& in) {
  const std::string data = in.value("data", "");
  Check(xrcm_publish(QueueOf(in).handle, in.value("rank", XRCM_ANY_RANK), in.value("index", 0U),
                     data.data(), data.size()));
  xrcm_address address{};
  Check(xrcm_queue_address(QueueOf(in).handle, &address));
  return {address.node, address.rank, address.index};
}

Json DestroyQueue(const Json& in) {
  Check((in.value("abandon", false) ? xrcm_abandon_queue : xrcm_destroy_queue)(QueueOf(in).handle));
  QueueOf(in) = {};
  return nullptr;
}

void NoteMessage(const ibv_wc& wc) {
  const Buffer& buffer = state().buffers.at(wc.wr_id);
  Json message{{"queue", buffer.queue}, {"status", wc.status}};
  if (wc.status == IBV_WC_SUCCESS) {
    message.update(
        {{"text", std::string(BytesOf(buffer.place), wc.opcode == IBV_WC_RECV ? wc.byte_len : 0)},
         {"qp_num", wc.qp_num},
         {"src_qp", wc.src_qp}});
    if ((wc.wc_flags & IBV_WC_WITH_IMM) != 0) message["imm"] = ntohl(wc.imm_data);
  }
  state().messages.push_back(message);
  if (state().queues[buffer.queue].handle != nullptr) PostBuffer(wc.wr_id);
}

void NoteCompletion(const xrcm_completion& done) {
  Json out{{"id", done.wc.wr_id - kFirstRequestId},
           {"status", done.wc.status},
           {"opcode", done.wc.opcode},
           {"verdict", xrcm_verdict_str(done.verdict)},
           {"destination", IndexOf(state().destinations, done.destination)}};
  const ibv_sge& place = state().requests.at(done.wc.wr_id);
  if (done.wc.opcode == IBV_WC_RDMA_READ) out["text"] = std::string(BytesOf(place), place.length);
  if (done.wc.opcode == IBV_WC_FETCH_ADD || done.wc.opcode == IBV_WC_COMP_SWAP) {
    out["value"] = *reinterpret_cast<const uint64_t*>(BytesOf(place));
  }
  state().completions.push_back(out);
}

// One at a time, so that a test can stop between two verdicts.
bool PollOnce(xrcm_endpoint* endpoint) {
  xrcm_completion done{};
  const int count = xrcm_poll(endpoint, &done, 1);
  if (count < 0) Check(-count);
  if (count == 1) done.verdict == XRCM_VERDICT_NONE ? NoteMessage(done.wc) : NoteCompletion(done);
  return count == 1;
}

bool PollOnce(ibv_cq* cq) {
  for (xrcm_endpoint* endpoint : state().endpoints) {
    if (endpoint != nullptr && OptionsOf(endpoint).cq == cq) return PollOnce(endpoint);
  }
  ibv_wc wc{};
  if (ibv_poll_cq(cq, 1, &wc) != 1) return false;
  wc.wr_id < kFirstRequestId ? NoteMessage(wc) : NoteCompletion({wc});
  return true;
}

// Waits for `count` entries. Without a count, it gives those that are there.
Json Collect(const Json& in, ibv_cq* cq, std::deque<Json>& entries) {
  const size_t count = in.value("count", SIZE_MAX);
  Await(in, [&] {
    while (entries.size() < count && PollOnce(cq)) {
    }
    return entries.size() >= count || count == SIZE_MAX;
  });
  Json taken = Json::array();
  for (; taken.size() < count && !entries.empty(); entries.pop_front()) {
    taken.push_back(entries.front());
  }
  return taken;
}

Json Expose(const Json&) {
  state().exposed =
      &Register(kExposedBytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ |
                                   IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
  const ibv_mr* mr = state().exposed->mr;
  return {{"addr", reinterpret_cast<uintptr_t>(mr->addr)}, {"rkey", mr->rkey}};
}

Json CreateEndpoint(const Json& in) {
  const xrcm_endpoint_options options{sizeof options,
                                      in.value("depth", 0U),
                                      in.value("max_sge", 0U),
                                      in.value("max_inline", 0U),
                                      in.value("cq_entries", 0U),
                                      CqOf(in),
                                      nullptr,
                                      in.value("reduced_depth", 0U),
                                      in.value("least_depth", 0U)};
  xrcm_endpoint* endpoint = nullptr;
  Check(xrcm_create_endpoint(state().domain, &options, &endpoint));
  state().endpoints.push_back(endpoint);
  return state().endpoints.size() - 1;
}

Json DestroyEndpoint(const Json& in) {
  Check(xrcm_destroy_endpoint(EndpointOf(in)));
  EndpointOf(in) = nullptr;
  return nullptr;
}

Json Resolve(const Json& in) {
  if (state().endpoints.empty()) CreateEndpoint(Json::object());
  const std::vector<xrcm_address> addresses = ToAddresses(in.at("addresses"));
  std::vector<xrcm_destination*> out(addresses.size());
  const int code =
      xrcm_resolve(EndpointOf(in), addresses.data(), addresses.size(),
                   in.value("flags", int{XRCM_CONNECT}), in.value("timeout_ms", 0U), out.data());
  Json indices = Json::array();
  for (xrcm_destination* handle : out) {
    if (handle != nullptr && IndexOf(state().destinations, handle).is_null()) {
      state().destinations.push_back(handle);
    }
    indices.push_back(IndexOf(state().destinations, handle));
  }
  if (code != 0) throw Failure{code, xrcm_last_error(), indices};
  return indices;
}

Json Connect(const Json& in) {
  Check(xrcm_connect(&DestinationOf(in), 1, in.value("flags", 0), in.value("timeout_ms", 0U)));
  return nullptr;
}

Json Describe(const Json& in) {
  constexpr const char* kStates[] = {"unresolved", "resolving",   "resolved", "connecting",
                                     "ready",      "unreachable", "failed"};
  xrcm_destination* destination = DestinationOf(in);
  if (in.contains("until")) {
    Await(in, [&] {
      PollOnce(EndpointOf(in));
      return in.at("until") == kStates[xrcm_destination_state(destination)];
    });
  }
  size_t length = 0;
  const auto* data = static_cast<const char*>(xrcm_destination_data(destination, &length));
  size_t count = 0;
  const uint32_t* neighbours = xrcm_destination_neighbours(destination, &count);
  const ibv_qp* qp = xrcm_destination_qp(destination);
  const int error = xrcm_destination_error(destination);
  return {{"state", kStates[xrcm_destination_state(destination)]},
          {"error", error},
          {"message", error == 0 ? "" : xrcm_last_error()},
          {"data", data == nullptr ? Json() : Json(std::string(data, length))},
          {"neighbours", std::vector(neighbours, neighbours + count)},
          {"qpn", qp == nullptr ? Json() : Json(qp->qp_num)}};
}

Json QueryQp(const Json& in) {
  ibv_qp* qp = xrcm_destination_qp(DestinationOf(in));
  if (qp != nullptr) qp->state = IBV_QPS_UNKNOWN;
  ibv_qp_attr attr{};
  ibv_qp_init_attr init{};
  Check(xrcm_query_qp(DestinationOf(in), &attr, in.value("mask", int{IBV_QP_STATE}), &init));
  Json out = FromQp(attr, init);
  out["cached_state"] = qp == nullptr ? IBV_QPS_UNKNOWN : qp->state;
  out["endpoint_cq"] = reinterpret_cast<uintptr_t>(OptionsOf(EndpointOf(in)).cq);
  return out;
}

Json QueryInFlight(const Json& in) {
  xrcm_in_flight out{.size = sizeof(out)};
  Check(xrcm_query_in_flight(DestinationOf(in), &out));
  return {{"to_node", out.to_node},
          {"to_destination", out.to_destination},
          {"is_oldest", out.oldest == DestinationOf(in)}};
}

ibv_send_wr ToRequest(const Json& in) {
  static const std::map<std::string, ibv_wr_opcode> kOpcodes = {
      {"send", IBV_WR_SEND},
      {"send_imm", IBV_WR_SEND_WITH_IMM},
      {"write", IBV_WR_RDMA_WRITE},
      {"write_imm", IBV_WR_RDMA_WRITE_WITH_IMM},
      {"read", IBV_WR_RDMA_READ},
      {"fetch_add", IBV_WR_ATOMIC_FETCH_AND_ADD},
      {"compare_swap", IBV_WR_ATOMIC_CMP_AND_SWP}};
  State& all = state();
  ibv_send_wr wr{.wr_id = kFirstRequestId + all.requests.size(),
                 .num_sge = 1,
                 .opcode = kOpcodes.at(in.value("opcode", "send")),
                 .send_flags = in.value("flags", unsigned{IBV_SEND_SIGNALED}),
                 .imm_data = htonl(in.value("imm", 0U)),
                 .qp_type = {.xrc = {in.value("srqn", 0U)}}};
  const uint64_t remote = in.value("addr", uint64_t{0}) + in.value("offset", 0U);
  const bool atomic =
      wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP;
  if (atomic) {
    wr.wr.atomic = {remote, in.value("compare_add", uint64_t{0}), in.value("swap", uint64_t{0}),
                    in.value("rkey", 0U)};
  } else {
    wr.wr.rdma = {remote, in.value("rkey", 0U)};
  }

  const std::string text = in.value("text", std::string(in.value("length", 8U), '.'));
  if (all.outbox == nullptr) all.outbox = &Register(kOutboxBytes, IBV_ACCESS_LOCAL_WRITE);
  if (all.outbox_used + text.size() > kOutboxBytes) all.outbox_used = 0;
  char* bytes = all.outbox->bytes.data() + all.outbox_used;
  all.outbox_used += (text.copy(bytes, text.size()) + 7) / 8 * 8;
  wr.sg_list = &all.requests[wr.wr_id];
  *wr.sg_list = {reinterpret_cast<uintptr_t>(bytes), static_cast<uint32_t>(text.size()),
                 all.outbox->mr->lkey};
  return wr;
}

// Gives the ids of the requests. A failure gives those that were posted.
Json Post(const Json& in) {
  std::vector<ibv_send_wr> chain;
  for (const Json& request : in.at("requests")) chain.push_back(ToRequest(request));
  for (size_t i = 1; i < chain.size(); ++i) chain[i - 1].next = &chain[i];
  ibv_send_wr* rest = chain.data();
  int code = 0;
  if (in.value("raw", false)) {
    code = ibv_post_send(state().raw_qps.back(), rest, &rest);
  } else {
    Await(in, [&] {
      code = xrcm_post(DestinationOf(in), rest, &rest);
      if (code == EAGAIN && in.value("wait_ms", 1) != 0) PollOnce(EndpointOf(in));
      return code != EAGAIN;
    });
  }
  Json ids = Json::array();
  for (const ibv_send_wr* wr = chain.data(); wr != (code == 0 ? nullptr : rest); wr = wr->next) {
    ids.push_back(wr->wr_id - kFirstRequestId);
  }
  if (code != 0) throw Failure{code, xrcm_last_error(), ids};
  return ids;
}

Json Poll(const Json& in) {
  const bool raw = in.value("raw", false);
  return Collect(in, raw ? state().raw_qps.back()->send_cq : OptionsOf(EndpointOf(in)).cq,
                 state().completions);
}

Json Flush(const Json& in) {
  return Await(in, [&] {
    while (PollOnce(EndpointOf(in))) {
    }
    return xrcm_flush(EndpointOf(in)) == 0;
  });
}

// For a command that is one call, and has no value.
auto Plain(int (*call)(const Json&)) {
  return [call](const Json& in) {
    Check(call(in));
    return Json();
  };
}

}  // namespace

Commands DataCommands() {
  return {
      {"create_queue", CreateQueue},
      {"publish", Publish},
      {"arm_queue",
       Plain([](const Json& in) { return xrcm_arm_queue(QueueOf(in).handle, in.at("limit")); })},
      {"destroy_queue", DestroyQueue},
      {"receive", [](const Json& in) { return Collect(in, QueueOf(in).cq, state().messages); }},
      {"expose", Expose},
      {"peek",
       [](const Json& in) {
         return std::string(&state().exposed->bytes.at(in.value("offset", 0U)));
       }},
      {"poke",
       [](const Json& in) {
         const std::string text = in.at("text");
         return text.copy(&state().exposed->bytes.at(in.value("offset", 0U)), text.size());
       }},
      {"create_endpoint", CreateEndpoint},
      {"destroy_endpoint", DestroyEndpoint},
      {"resolve", Resolve},
      {"connect", Connect},
      {"disconnect", Plain([](const Json& in) {
         return xrcm_disconnect(EndpointOf(in), in.at("node").get<std::string>().c_str());
       })},
      {"release", Plain([](const Json& in) { return xrcm_release(DestinationOf(in)); })},
      {"describe", Describe},
      {"query_qp", QueryQp},
      {"query_in_flight", QueryInFlight},
      {"cut_connection",
       Plain([](const Json& in) { return xrcm_cut_connection(DestinationOf(in)); })},
      {"post", Post},
      {"poll", Poll},
      {"flush", Flush},
  };
}

}  // namespace xrcm::rank
