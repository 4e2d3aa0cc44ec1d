// Seeded posts, arrivals and cancels, each checked against a walk through a plain vector.
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <random>

#include "provider/protocol/posted_receives.h"
#include "provider/protocol/unexpected_messages.h"

namespace xrcm::ofi {
namespace {

class MatchingSchedule {
 public:
  explicit MatchingSchedule(uint64_t seed) : random_(seed) {}

  // The queues grow past the length at which they are indexed, and are emptied, several times.
  void Run() {
    for (int phase = 0; phase < 8; ++phase) {
      const uint64_t posts_in_ten = phase % 2 == 0 ? 8 : 2;
      for (int step = 0; step < 300 && !testing::Test::HasFailure(); ++step) {
        Below(10) < posts_in_ten ? Post() : Arrive();
        if (Below(20) == 0) Cancel();
      }
      if (Below(2) == 0) Empty();
    }
  }

  size_t most_receives = 0, most_messages = 0;

 private:
  uint64_t Below(uint64_t bound) { return random_() % bound; }

  static bool Fits(const Filter& filter, const SourceQueues* source, uint64_t tag) {
    return (filter.source == nullptr || filter.source == source) && filter.AllowsTag(tag);
  }
  template <typename T, typename Predicate>
  static T* TakeFirst(std::vector<T*>& items, const Predicate& wanted) {
    const auto found = std::ranges::find_if(items, wanted);
    if (found == items.end()) return nullptr;
    T* const item = *found;
    items.erase(found);
    return item;
  }

  void Post() {
    // More patterns than unexpected messages have indexes for.
    constexpr uint64_t kMasks[] = {1, 2, 3, 0xf0, ~uint64_t{0}};
    const Filter filter = {.source = Below(4) == 0 ? nullptr : &sources_[Below(sources_.size())],
                           .tag = Below(tags_),
                           .ignore = Below(4) == 0 ? kMasks[Below(std::size(kMasks))] : 0};
    Unexpected* const expected = TakeFirst(plain_messages_, [&](const Unexpected* each) {
      return Fits(filter, each->source, each->message.header.tag);
    });
    ASSERT_EQ(messages_.Find(filter), expected);
    if (expected != nullptr) return messages_.Remove(expected);
    Receive& receive = all_receives_.emplace_back();
    receive.filter = filter;
    receive.context = &contexts_[Below(contexts_.size())];
    receives_.Add(&receive);
    plain_receives_.push_back(&receive);
    most_receives = std::max(most_receives, plain_receives_.size());
  }

  void Arrive() {
    SourceQueues& source = sources_[Below(sources_.size())];
    const uint64_t tag = Below(tags_);
    Receive* const expected = TakeFirst(
        plain_receives_, [&](const Receive* each) { return Fits(each->filter, &source, tag); });
    ASSERT_EQ(receives_.Find(source, tag), expected);
    if (expected != nullptr) return receives_.Remove(expected);
    Unexpected& message = all_messages_.emplace_back();
    message.source = &source;
    message.message.header.tag = tag;
    messages_.Add(&message);
    plain_messages_.push_back(&message);
    most_messages = std::max(most_messages, plain_messages_.size());
  }

  void Cancel() {
    const void* const context = &contexts_[Below(contexts_.size())];
    Receive* const expected =
        TakeFirst(plain_receives_, [&](const Receive* each) { return each->context == context; });
    ASSERT_EQ(receives_.FindByContext(context), expected);
    if (expected != nullptr) receives_.Remove(expected);
  }

  void Empty() {
    for (Receive* receive : std::exchange(plain_receives_, {})) {
      ASSERT_EQ(receives_.oldest(), receive);
      receives_.Remove(receive);
    }
    for (Unexpected* message : std::exchange(plain_messages_, {})) {
      ASSERT_EQ(messages_.oldest(), message);
      messages_.Remove(message);
    }
  }

  std::mt19937_64 random_;
  const uint64_t tags_ = uint64_t{4} << Below(8);
  std::array<SourceQueues, 3> sources_;
  std::array<char, 100> contexts_{};
  std::deque<Receive> all_receives_;
  std::deque<Unexpected> all_messages_;
  PostedReceives receives_;
  UnexpectedMessages messages_;
  std::vector<Receive*> plain_receives_;
  std::vector<Unexpected*> plain_messages_;
};

TEST(MatchingTest, EachMatchIsTheEarliestThatFits) {
  size_t most_receives = 0, most_messages = 0;
  for (uint64_t seed = 1; seed <= 100; ++seed) {
    MatchingSchedule schedule(seed);
    schedule.Run();
    ASSERT_FALSE(HasFailure()) << "seed " << seed;
    most_receives = std::max(most_receives, schedule.most_receives);
    most_messages = std::max(most_messages, schedule.most_messages);
  }
  // Enough for the indexes to have grown.
  EXPECT_GT(most_receives, 256);
  EXPECT_GT(most_messages, 256);
}

}  // namespace
}  // namespace xrcm::ofi
