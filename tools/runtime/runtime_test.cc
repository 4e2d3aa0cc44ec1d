#include <dlfcn.h>
#include <gtest/gtest.h>

#include <cstdio>
#include <cstdlib>
#include <set>
#include <vector>

namespace {

TEST(RuntimeTest, RandomBytesFillTheBufferAndNoMore) {
  std::vector<uint64_t> words(1000);
  arc4random_buf(&words[1], (words.size() - 2) * sizeof words[0]);
  EXPECT_EQ(words.front() | words.back(), 0);
  EXPECT_EQ(std::set(words.begin(), words.end()).size(), words.size() - 1);
}

TEST(RuntimeTest, FindsTheSameUnwindTablesAsGlibc) {
  const auto glibcs =
      reinterpret_cast<decltype(&_dl_find_object)>(dlsym(RTLD_NEXT, "_dl_find_object"));
  ASSERT_NE(glibcs, &_dl_find_object);
  dl_find_object ours{};
  dl_find_object theirs{};
  for (void* code : {reinterpret_cast<void*>(&arc4random), dlsym(RTLD_NEXT, "puts")}) {
    ASSERT_EQ(_dl_find_object(code, &ours), 0);
    ASSERT_EQ(glibcs(code, &theirs), 0);
    EXPECT_EQ(ours.dlfo_eh_frame, theirs.dlfo_eh_frame);
  }
  EXPECT_EQ(_dl_find_object(&ours, &ours), -1);
}

}  // namespace
