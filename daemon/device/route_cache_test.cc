#include "daemon/device/route_cache.h"

#include <gtest/gtest.h>

#include <atomic>

namespace xrcm::daemon {
namespace {

class RouteCacheTest : public testing::Test {
 protected:
  void RequestRoute(const std::string& peer = "n1") {
    ++requests_;
    cache_.GetRoute(DomainId{1}, peer, ends_,
                    [this](const auto& route) { answers_.push_back(route); });
  }

  void AwaitAnswers() {
    while (answers_.size() < requests_) {
      loop_.Wait(std::nullopt);
      loop_.Dispatch();
    }
  }

  // The LID in the path that the cache gives, or minus the errno.
  int ResolveLid(const std::string& peer = "n1") {
    RequestRoute(peer);
    AwaitAnswers();
    return answers_.back().ok() ? (*answers_.back())->path.ah_attr.dlid : -answers_.back().code();
  }

  RouteEnds ends_{.remote = {.lid = 7}};
  std::atomic<int> queries_ = 0;
  std::atomic<bool> reachable_ = true;
  size_t requests_ = 0;
  std::vector<Result<RouteCache::SharedRoute>> answers_;
  Loop loop_;
  WorkerPool pool_{4};
  RouteCache cache_{loop_, pool_, [this](const RouteEnds& ends) -> Result<verbs::Path> {
                      ++queries_;
                      if (!reachable_) return Error{ETIMEDOUT, "no answer"};
                      return verbs::Path{.ah_attr = {.dlid = ends.remote.lid}};
                    }};
};

TEST_F(RouteCacheTest, CallersWhoMissTogetherAndLaterOnesShareOneQuery) {
  for (int i = 0; i < 8; ++i) RequestRoute();
  AwaitAnswers();
  EXPECT_EQ(ResolveLid(), 7);
  EXPECT_EQ(queries_, 1);
  EXPECT_EQ((*answers_.front())->message, (*answers_.back())->message);
}

TEST_F(RouteCacheTest, AFailureIsSharedButNotKept) {
  reachable_ = false;
  RequestRoute();
  EXPECT_EQ(ResolveLid(), -ETIMEDOUT);
  reachable_ = true;
  EXPECT_EQ(ResolveLid(), 7);
  EXPECT_EQ(queries_, 2);
}

TEST_F(RouteCacheTest, ARouteDoesNotOutliveEitherAddress) {
  EXPECT_EQ(ResolveLid(), 7);
  ends_.remote.lid = 8;
  EXPECT_EQ(ResolveLid(), 8);
  ends_.local.address.lid = 3;
  EXPECT_EQ(ResolveLid(), 8);
  EXPECT_EQ(queries_, 3);
}

TEST_F(RouteCacheTest, DomainsWithDifferentRailSettingsKeepARouteEach) {
  for (const uint8_t traffic_class : {0, 106, 0, 106}) {
    ends_.rail.traffic_class = traffic_class;
    EXPECT_EQ(ResolveLid(), 7);
  }
  EXPECT_EQ(queries_, 2);
}

TEST_F(RouteCacheTest, ForgettingOnePeerKeepsTheOthers) {
  for (const char* peer : {"n1", "n2"}) ResolveLid(peer);
  cache_.ForgetPeer("n1");
  for (const char* peer : {"n1", "n2"}) ResolveLid(peer);
  EXPECT_EQ(queries_, 3);
}

TEST_F(RouteCacheTest, ForgettingAPeerStartsNoSecondQueryBesideARunningOne) {
  RequestRoute();
  cache_.ForgetPeer("n1");
  EXPECT_EQ(ResolveLid(), 7);
  EXPECT_EQ(queries_, 1);
}

TEST_F(RouteCacheTest, AQueryFromBeforeAClearIsAnsweredButNotKept) {
  RequestRoute();
  cache_.Clear();
  AwaitAnswers();
  EXPECT_TRUE(answers_.front().ok());
  EXPECT_EQ(ResolveLid(), 7);
  EXPECT_EQ(queries_, 2);
}

}  // namespace
}  // namespace xrcm::daemon
