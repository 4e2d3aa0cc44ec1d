#include "sim/cli/node_config.h"

#include <fcntl.h>
#include <toml++/toml.h>

#include <filesystem>
#include <fstream>
#include <stdexcept>

namespace sim {
namespace {

std::string Hostlist(const ClusterOptions& options) {
  return "n[0-" + std::to_string(options.fabric.nodes.size() - 1) + "]";
}

// Tables merge key by key; any other value replaces the old one.
void Merge(const toml::table& from, toml::table& into) {
  for (const auto& [key, value] : from) {
    if (value.is_table() && into[key].is_table()) {
      Merge(*value.as_table(), *into[key].as_table());
    } else {
      into.insert_or_assign(key, value);
    }
  }
}

toml::table Parse(const std::string& path) {
  try {
    return toml::parse_file(path);
  } catch (const toml::parse_error& error) {
    throw std::runtime_error(path + ":" + std::to_string(error.source().begin.line) + ": " +
                             std::string(error.description()));
  }
}

void RunQuietly(const std::vector<std::string>& command) {
  const int status = Wait(Fork([&]() -> int {
    dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDOUT_FILENO);
    Exec(command);
  }));
  if (status != 0) throw std::runtime_error("`" + Join(command, " ") + "` " + DescribeExit(status));
}

}  // namespace

void WriteConfig(const ClusterDir& dir, const ClusterOptions& options, int node,
                 const Network& network, const Port& metrics) {
  const std::string name = NodeName(node);
  toml::table addresses;
  for (int peer = 0; peer < std::ssize(options.fabric.nodes); ++peer) {
    addresses.insert(NodeName(peer), network.route(node, peer).ToString());
  }
  toml::table config{
      {"node", toml::table{{"name", name}, {"runtime_dir", dir.runtime(name)}}},
      {"peers", toml::table{{"nodes", Hostlist(options)},
                            {"listen", network.listener(node).ToString()},
                            {"plaintext", options.plaintext},
                            {"addresses", addresses}}},
      {"metrics", toml::table{{"listen", metrics.ToString()}}},
  };
  if (!options.plaintext) {
    config.insert("tls", toml::table{{"ca", dir.tls() + "/ca.crt"},
                                     {"cert", dir.tls() + "/{node}.crt"},
                                     {"key", dir.tls() + "/{node}.key"}});
  }
  if (options.fabric.rails > 1) {
    toml::array rails;
    for (int rail = 0; rail < options.fabric.rails; ++rail) {
      const std::string number = std::to_string(rail);
      rails.push_back(toml::table{{"name", "rail" + number}, {"device", "softhca" + number}});
    }
    config.insert("rail", rails);
  }
  for (const std::string& path : options.extra_config[node]) Merge(Parse(path), config);

  std::ofstream file(dir.config(name));
  file << config << '\n';
  if (!file.flush()) throw std::runtime_error("cannot write " + dir.config(name));
}

void IssueCertificates(const ClusterDir& dir, const ClusterOptions& options) {
  std::filesystem::create_directory(dir.tls());
  const std::string xrcctl = Installed("bin/xrcctl");
  RunQuietly({xrcctl, "cert", "init", "--dir", dir.tls()});
  RunQuietly({xrcctl, "cert", "issue", "--dir", dir.tls(), Hostlist(options)});
  if (const std::optional<uid_t> uid = options.service.uid) {
    for (const auto& file : std::filesystem::directory_iterator(dir.tls())) {
      Check(chown(file.path().c_str(), *uid, *uid), file.path());
    }
  }
}

}  // namespace sim
