// Fixtures for tests that run on any device. Both ends are contexts of one port.
//
// A test with Xrc in its name needs XRC. One with Mlx in its name expects what Mellanox's adapters
// do where devices differ. All others hold on Linux's rxe too.

#ifndef TESTS_CONFORMANCE_VERBS_FIXTURES_H_
#define TESTS_CONFORMANCE_VERBS_FIXTURES_H_

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <string>

#include "tests/conformance/rig.h"

namespace conformance {

class TwoEnds : public testing::Test {
 protected:
  End a_, b_;
};

// Runs for each type of QP that it is instantiated with.
class ByQpType : public TwoEnds, public testing::WithParamInterface<ibv_qp_type> {
 protected:
  bool xrc() const { return GetParam() != IBV_QPT_RC; }
};

inline std::string QpTypeName(const testing::TestParamInfo<ibv_qp_type>& info) {
  return info.param == IBV_QPT_RC ? "Rc" : info.param == IBV_QPT_XRC_SEND ? "Xrc" : "XrcReceive";
}

// A file that names a domain.
struct DomainFile {
  ~DomainFile() { close(fd); }

  const int fd = memfd_create("domain", 0);
};

}  // namespace conformance

#endif  // TESTS_CONFORMANCE_VERBS_FIXTURES_H_
