#include "sim/cli/control.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <cstdio>
#include <nlohmann/json.hpp>
#include <stdexcept>

namespace sim {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Fault, kind, node, rail, milliseconds, reset, kill, empty_store,
                                   close_sockets, environment, starts)

namespace {

// nlohmann::json sorts keys, so nodes travel as an array, and get their order back for printing.
using Json = nlohmann::json;

constexpr size_t kMaxRequestBytes = 1 << 20;

void Send(const Fd& socket, const Json& message) {
  const std::string line = message.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
  send(socket.get(), line.data(), line.size(), MSG_NOSIGNAL);
}

const char* NameOf(Service::State state) {
  constexpr const char* kNames[] = {"stopped", "starting", "running", "stopping", "failed"};
  return kNames[static_cast<int>(state)];
}

Json Objects(Cluster& cluster) {
  Json nodes = Json::array();
  for (const Cluster::Node& node : cluster.nodes()) {
    const softhca::NodeCounts counts = cluster.Counts(node);
    nodes.push_back({{"domains", counts.domains},
                     {"srqs", counts.srqs},
                     {"send_qps", counts.send_qps},
                     {"recv_qps", counts.recv_qps},
                     {"rc_qps", counts.rc_qps},
                     {"contexts", counts.contexts},
                     {"pds", counts.pds},
                     {"mrs", counts.mrs},
                     {"cqs", counts.cqs}});
  }
  return nodes;
}

Json Status(Cluster& cluster) {
  Json nodes = Json::array();
  for (const Cluster::Node& node : cluster.nodes()) {
    const int index = static_cast<int>(nodes.size());
    const softhca::NodeCounts counts = cluster.Counts(node);
    Json status = {
        {"delivered_bytes", counts.delivered_bytes},
        {"route_queries", counts.route_queries},
        {"rail_bytes", std::vector(counts.rail_bytes, counts.rail_bytes + cluster.rails())},
        {"pinned_bytes", counts.pinned_bytes},
        {"held_receives", counts.held_receives},
        {"lost_receives", counts.lost_receives}};
    if (const Service* daemon = node.daemon.get()) {
      std::vector<std::string> stored;
      for (const auto& entry : daemon->store().entries()) stored.push_back(entry.name);
      status.update({{"state", NameOf(daemon->state())},
                     {"daemon_pid", daemon->pid() != 0 ? Json(daemon->pid()) : Json()},
                     {"starts", daemon->starts()},
                     {"crashes", daemon->crashes()},
                     {"stored", stored},
                     {"partitioned", cluster.network().reach(index) != Network::Reach::kOpen},
                     {"socket", cluster.dir().socket(node.name)},
                     {"runtime_dir", cluster.dir().runtime(node.name)},
                     {"config", cluster.dir().config(node.name)},
                     {"log", daemon->log_path()},
                     {"listen", cluster.network().listener(index).ToString()},
                     {"metrics", node.metrics->ToString()}});
    }
    nodes.push_back(std::move(status));
  }
  return nodes;
}

// Whoever sets a daemon's environment runs code as the daemon's user.
void RequireOwner(const Fd& socket) {
  ucred caller = {};
  socklen_t size = sizeof(caller);
  Check(getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &caller, &size), "SO_PEERCRED");
  if (caller.uid != geteuid() && caller.uid != 0) {
    throw std::runtime_error("only the user who started the cluster may use --env");
  }
}

Json Call(const ClusterDir& dir, const std::string& command, const Json& argument = {}) {
  const Fd socket = ConnectUnix(dir.control());
  Send(socket, {{"command", command}, {"argument", argument}});
  std::string line;
  while (!line.ends_with('\n')) {
    char block[16384];
    const ssize_t size = read(socket.get(), block, sizeof(block));
    if (size <= 0) throw std::runtime_error("the cluster ended before it answered");
    line.append(block, size);
  }
  Json reply = Json::parse(line);
  if (reply.contains("error")) throw std::runtime_error(reply["error"].get<std::string>());
  return reply["result"];
}

void PrintJson(const Json& nodes) {
  std::vector<std::string> lines;
  for (int index = 0; index < std::ssize(nodes); ++index) {
    lines.push_back(Json(NodeName(index)).dump() + ": " + nodes[index].dump());
  }
  std::printf("{\n  %s\n}\n", Join(lines, ",\n  ").c_str());
}

void PrintTable(const Json& nodes, const std::vector<std::string>& columns) {
  std::vector<std::vector<std::string>> rows = {{"node"}};
  rows[0].insert(rows[0].end(), columns.begin(), columns.end());
  for (int index = 0; index < std::ssize(nodes); ++index) {
    std::vector<std::string>& row = rows.emplace_back(1, NodeName(index));
    for (const std::string& column : columns) {
      const Json value = nodes[index].value(column, Json());
      row.push_back(value.is_null()     ? "-"
                    : value.is_string() ? value.get<std::string>()
                                        : value.dump());
    }
  }
  for (size_t column = 0; column < columns.size(); ++column) {
    size_t width = 0;
    for (const auto& row : rows) width = std::max(width, row[column].size());
    for (auto& row : rows) row[column].resize(width, ' ');
  }
  for (const auto& row : rows) std::puts(Join(row, "  ").c_str());
}

}  // namespace

ControlServer::ControlServer(EventLoop& loop, Cluster& cluster)
    : loop_(loop),
      cluster_(cluster),
      listener_(BindUnix(cluster.dir().control(), SOCK_STREAM | SOCK_NONBLOCK)),
      watch_(loop.Watch(listener_.get(), EPOLLIN, [this] { Accept(); })) {}

void ControlServer::Accept() {
  Fd socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
  if (!socket) return;
  // A caller that stops reading a long reply must not hold the loop for good.
  const timeval patience = {.tv_sec = 5};
  setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));
  const auto caller = callers_.insert(callers_.end(), {std::move(socket)});
  caller->watch = loop_.Watch(caller->socket.get(), EPOLLIN, [this, caller] { Read(caller); });
}

void ControlServer::Read(std::list<Caller>::iterator caller) {
  char block[4096];
  const ssize_t size = read(caller->socket.get(), block, sizeof(block));
  if (size > 0 && caller->request.size() < kMaxRequestBytes) {
    caller->request.append(block, size);
    if (!caller->request.ends_with('\n')) return;
    caller->watch.reset();
    Serve(caller->request, std::make_shared<Fd>(std::move(caller->socket)));
  }
  callers_.erase(caller);
}

void ControlServer::Serve(const std::string& text, const std::shared_ptr<Fd>& socket) {
  try {
    const Json request = Json::parse(text);
    const std::string command = request.at("command");
    if (command == "objects") return Send(*socket, {{"result", Objects(cluster_)}});
    if (command == "status") return Send(*socket, {{"result", Status(cluster_)}});
    if (command == "nodes") return Send(*socket, {{"result", cluster_.nodes().size()}});
    if (command != "fault") throw std::runtime_error("unknown request '" + command + "'");
    const Fault fault = request.at("argument");
    if (!fault.environment.empty()) RequireOwner(*socket);
    cluster_.Apply(fault, [socket](const std::string& error) {
      Send(*socket, error.empty() ? Json{{"result", nullptr}} : Json{{"error", error}});
    });
  } catch (const std::exception& error) {
    Send(*socket, {{"error", error.what()}});
  }
}

int CountNodes(const ClusterDir& dir) { return Call(dir, "nodes"); }

void RequestFault(const ClusterDir& dir, const Fault& fault) { Call(dir, "fault", fault); }

void PrintObjects(const ClusterDir& dir, bool all, bool json) {
  Json nodes = Call(dir, "objects");
  std::vector<std::string> columns = {"domains", "srqs", "send_qps", "recv_qps", "rc_qps"};
  for (const char* other : {"contexts", "pds", "mrs", "cqs"}) {
    if (all) {
      columns.push_back(other);
    } else {
      for (Json& node : nodes) node.erase(other);
    }
  }
  json ? PrintJson(nodes) : PrintTable(nodes, columns);
}

void PrintStatus(const ClusterDir& dir, bool json) {
  const Json nodes = Call(dir, "status");
  if (json) return PrintJson(nodes);
  PrintTable(nodes, {"state", "daemon_pid", "starts", "crashes", "partitioned", "delivered_bytes",
                     "metrics", "log"});
}

}  // namespace sim
