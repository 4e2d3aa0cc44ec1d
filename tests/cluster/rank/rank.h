// What the parts of the test rank share. tests/harness/rank.py lists the commands. All of it is for
// the main thread; traffic.cc's threads have state of their own.
#ifndef TESTS_CLUSTER_RANK_RANK_H_
#define TESTS_CLUSTER_RANK_RANK_H_

#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "xrcm/xrcm.h"

namespace xrcm::rank {

using Json = nlohmann::json;
using Commands = std::map<std::string, std::function<Json(const Json&)>>;

// Thrown for a call that failed; it becomes the reply.
struct Failure {
  int code;
  std::string message;
  Json details = Json::object();
};

inline void Check(int code) {
  if (code != 0) throw Failure{code, xrcm_last_error()};
}
inline void CheckVerb(int code) {
  if (code != 0) throw Failure{code, "a verb failed"};
}
template <typename T>
T* Made(T* object) {
  if (object == nullptr) throw Failure{errno, "a verb failed"};
  return object;
}

struct Memory {
  std::vector<char> bytes;
  ibv_mr* mr = nullptr;
};

struct Queue {
  xrcm_queue* handle = nullptr;
  ibv_cq* cq = nullptr;
};

// A receive's `wr_id` is its index in State::buffers.
struct Buffer {
  size_t queue;
  ibv_sge place;
};

// Commands name an object by its index here, and mean the newest if they name none.
struct State {
  xrcm_domain* domain = nullptr;
  // That of another library in the process.
  ibv_context* other_context = nullptr;
  std::deque<Memory> memory;
  std::vector<ibv_cq*> cqs;
  std::vector<Queue> queues;
  std::vector<Buffer> buffers;
  std::vector<xrcm_endpoint*> endpoints;
  std::vector<xrcm_destination*> destinations;
  std::vector<ibv_qp*> raw_qps;
  Memory* exposed = nullptr;
  Memory* outbox = nullptr;
  size_t outbox_used = 0;
  // Where each request's bytes are, by its `wr_id`.
  std::map<uint64_t, ibv_sge> requests;
  // Taken from a CQ, and not yet reported.
  std::deque<Json> completions;
  std::deque<Json> messages;
};

State& state();

template <typename T>
T& Pick(std::vector<T>& all, const Json& in, const char* key) {
  return all.at(in.value(key, all.size() - 1));
}
// Null for one that is not there.
template <typename T>
Json IndexOf(const std::vector<T*>& all, const T* object) {
  for (size_t i = all.size(); i-- > 0;) {
    if (object != nullptr && all[i] == object) return i;
  }
  return nullptr;
}

Memory& Register(size_t bytes, unsigned access);
// Calls `step` until it gives true or the command's `wait_ms` are over, and gives its last answer.
bool Await(const Json& in, const std::function<bool()>& step);
// Borrows from `in`, a list of [node, rank] or [node, rank, index].
std::vector<xrcm_address> ToAddresses(const Json& in);
Json FromQp(const ibv_qp_attr& attr, const ibv_qp_init_attr& init);

Commands DomainCommands();
Commands DataCommands();
Commands HostCommands();
Commands TrafficCommands();

}  // namespace xrcm::rank

#endif  // TESTS_CLUSTER_RANK_RANK_H_
