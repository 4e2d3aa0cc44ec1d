// Where things are: in the installed tree, and in a running cluster's directory. Plain values.

#ifndef SIM_CLI_LAYOUT_H_
#define SIM_CLI_LAYOUT_H_

#include <optional>
#include <string>
#include <utility>

namespace sim {

// Names the directory of the enclosing cluster.
inline constexpr char kClusterVariable[] = "XRCM_SIM";

// A path under the prefix that this executable is installed in.
std::string Installed(const std::string& relative);

std::string NodeName(int index);

class ClusterDir {
 public:
  // Private to its creator; root's is open to every user.
  static ClusterDir Create();
  static std::optional<ClusterDir> Enclosing();
  // Throws if there is none.
  static ClusterDir RequireEnclosing();

  const std::string& path() const { return path_; }
  std::string control() const { return path_ + "/control"; }
  std::string fabric() const { return path_ + "/fabric"; }
  std::string tls() const { return path_ + "/tls"; }
  // A link to libsofthca.so: LD_PRELOAD cannot hold a prefix that has a space or a colon.
  std::string preload() const { return path_ + "/libsofthca.so"; }
  std::string node(const std::string& name) const { return path_ + "/" + name; }
  std::string config(const std::string& name) const { return node(name) + "/xrcmd.toml"; }
  std::string notify(const std::string& name) const { return node(name) + "/notify"; }
  std::string runtime(const std::string& name) const { return node(name) + "/run"; }
  std::string socket(const std::string& name) const { return runtime(name) + "/xrcmd.sock"; }

  // Set this process's environment: for the cluster but no node, and for one of its nodes.
  void Enter() const;
  void EnterNode(const std::string& name) const;
  static void LeaveNode();

 private:
  explicit ClusterDir(std::string path) : path_(std::move(path)) {}

  std::string path_;
};

}  // namespace sim

#endif  // SIM_CLI_LAYOUT_H_
