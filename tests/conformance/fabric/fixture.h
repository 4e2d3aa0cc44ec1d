// A fixture that runs a fabric of its own, with nodes n0, n1, ...

#ifndef TESTS_CONFORMANCE_FABRIC_FIXTURE_H_
#define TESTS_CONFORMANCE_FABRIC_FIXTURE_H_

#include <gtest/gtest.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <deque>
#include <optional>
#include <string>

#include "sim/softhca/control.h"
#include "tests/conformance/child.h"
#include "tests/conformance/rig.h"

namespace conformance {

class Fabric : public testing::Test {
 protected:
  Fabric() {
    Require(mkdtemp(directory_.data()) != nullptr && chmod(directory_.c_str(), 0755) == 0,
            "make a directory");
    setenv(softhca::kSocketVariable, socket().c_str(), 1);
    SetNodes(2);
    spec_.memlock_limit = false;  // One process plays many nodes.
  }
  ~Fabric() override {
    unlink(socket().c_str());
    rmdir(directory_.c_str());
  }

  static std::string Name(int node) { return "n" + std::to_string(node); }
  std::string socket() const { return directory_ + "/broker"; }

  void SetNodes(int count) {
    spec_.nodes.clear();
    for (int node = 0; node < count; ++node) spec_.nodes.push_back({.name = Name(node)});
  }

  // The first call starts the fabric that `spec_` describes.
  softhca::Control& control() {
    if (!control_) {
      broker_.emplace([this](const Line& parent) {
        softhca::RunBroker(spec_, socket(), [&] { parent.Write(true); });
      });
      broker_->Read<bool>();
      control_.emplace(socket());
    }
    return *control_;
  }

  // Ends the fabric, so that the next call starts another.
  void Restart() {
    ends_.clear();
    control_.reset();
    broker_.reset();
    unlink(socket().c_str());
  }

  // Puts this process on a node.
  void Enter(int node) {
    control();
    setenv(softhca::kNodeVariable, Name(node).c_str(), 1);
  }

  End& On(int node, int rail = 0) {
    Enter(node);
    return ends_.emplace_back(("softhca" + std::to_string(rail)).c_str());
  }

  softhca::FabricSpec spec_;
  std::optional<Child> broker_;

 private:
  std::string directory_ = "/tmp/softhca.XXXXXX";
  std::optional<softhca::Control> control_;
  std::deque<End> ends_;
};

class OnEachLink : public Fabric, public testing::WithParamInterface<softhca::Link> {
 protected:
  OnEachLink() { spec_.link = GetParam(); }

  bool roce() const { return GetParam() == softhca::Link::kRoce; }
};

inline const auto kLinks = testing::Values(softhca::Link::kInfiniBand, softhca::Link::kRoce);

inline std::string LinkName(const testing::TestParamInfo<softhca::Link>& info) {
  return info.param == softhca::Link::kRoce ? "Roce" : "InfiniBand";
}

inline constexpr ibv_qp_type kXrc = IBV_QPT_XRC_SEND;
inline const Work kWrite = {.opcode = IBV_WR_RDMA_WRITE};

}  // namespace conformance

#endif  // TESTS_CONFORMANCE_FABRIC_FIXTURE_H_
