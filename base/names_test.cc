#include <gtest/gtest.h>

#include <cerrno>
#include <random>
#include <set>

#include "base/escape.h"
#include "base/hostlist.h"
#include "base/node_names.h"

namespace xrcm {
namespace {

using Names = std::vector<std::string>;

Names Expand(std::string_view hostlist) { return ExpandHostlist(hostlist).value(); }

std::string RandomText(std::mt19937& random, std::string_view alphabet, size_t longest) {
  std::string text(random() % (longest + 1), ' ');
  for (char& c : text) c = alphabet[random() % alphabet.size()];
  return text;
}

TEST(HostlistTest, KeepsOrderAndRepeats) {
  EXPECT_EQ(Expand("n[3,1-2],login,n1"), (Names{"n3", "n1", "n2", "login", "n1"}));
}

TEST(HostlistTest, PadsToTheWidthOfTheFirstNumber) {
  EXPECT_EQ(Expand("n[008-010]"), (Names{"n008", "n009", "n010"}));
  EXPECT_EQ(Expand("n[9-10,099-100]"), (Names{"n9", "n10", "n099", "n100"}));
  EXPECT_EQ(Expand("n[4294967295]"), Names{"n4294967295"});
}

TEST(HostlistTest, VariesTheLastBracketFastest) {
  EXPECT_EQ(Expand("r[1-2]n[0-1]-ib"), (Names{"r1n0-ib", "r1n1-ib", "r2n0-ib", "r2n1-ib"}));
}

TEST(HostlistTest, IgnoresWhiteSpaceAndEmptyItems) {
  EXPECT_EQ(Expand(" a,\r\n b[1, 3 - 4]\tc,, "), (Names{"a", "b1", "b3", "b4", "c"}));
  EXPECT_EQ(Expand(" "), Names{});
}

TEST(HostlistTest, NamesTheMistake) {
  const std::pair<std::string, std::string> cases[] = {
      {"n[1-3", "not closed"},       {"n[1[2]]", "not closed"},
      {"n1]", "no [ before"},        {"n[3-1]", "backwards"},
      {"n[]", "not a number"},       {"n[1,]", "not a number"},
      {"n[a-c]", "not a number"},    {"n[1-2-3]", "not a number"},
      {"../etc", "not a node name"}, {"n\x1b", "\"n\\x1b\" is not a node name"},
      {"-n", "not a node name"},     {std::string(64, 'n') + "[1]", "longer than 64"}};
  for (const auto& [hostlist, words] : cases) {
    const auto names = ExpandHostlist(hostlist);
    ASSERT_EQ(names.code(), EINVAL) << hostlist;
    EXPECT_NE(names.error().message.find(words), std::string::npos) << names.error().message;
  }
}

TEST(HostlistTest, RefusesMoreThanTheLimit) {
  EXPECT_EQ(Expand("n[1-65536]").size(), kMaxHostlistNodes);
  for (const char* hostlist : {"n[0-65536]", "n[0-4294967295]", "n[1-65536,0]", "n[1-65536],x",
                               "a[1-300]b[1-300]c[1-300]"}) {
    EXPECT_EQ(ExpandHostlist(hostlist).code(), E2BIG) << hostlist;
  }
}

TEST(HostlistTest, RandomInputGivesValidNamesOrAPrintableError) {
  std::mt19937 random(1);
  int ranges = 0;
  for (int i = 0; i < 30000; ++i) {
    const std::string text = RandomText(random, "nn[[]]0119--, /\x1b", 8);
    const auto names = ExpandHostlist(text);
    if (!names.ok()) {
      ASSERT_EQ(Printable(names.error().message), names.error().message);
      continue;
    }
    std::string plain;
    for (const std::string& name : *names) plain += name + ",";
    ASSERT_EQ(plain.find_first_of("[]/\x1b "), std::string::npos) << Quote(text);
    ASSERT_EQ(Expand(plain), *names) << Quote(text);
    ranges += text.find('[') != std::string::npos;
  }
  EXPECT_GT(ranges, 20);
}

TEST(EscapeTest, LeavesOrdinaryTextInAnyScript) {
  EXPECT_EQ(Escape("job 12.0/données 作业 🙂"), "job 12.0/données 作业 🙂");
}

TEST(EscapeTest, DisarmsTerminalSequencesAndForgedLines) {
  EXPECT_EQ(Quote("a\"\\\n\r\t\x1b[2J\x7f"), R"("a\"\\\n\r\t\x1b[2J\x7f")");
  EXPECT_EQ(Escape(std::string_view("\0", 1)), R"(\x00)");
  EXPECT_EQ(Escape("\xc2\x9b"), R"(\xc2\x9b)");
  EXPECT_EQ(Escape("\xe2\x80\xae"), R"(\xe2\x80\xae)");
}

TEST(EscapeTest, ShowsBytesThatAreNotUtf8) {
  EXPECT_EQ(Escape("\x9b\xff\xc3"), R"(\x9b\xff\xc3)");
  EXPECT_EQ(Escape("\xc0\xaf"), R"(\xc0\xaf)");                  // An overlong '/'.
  EXPECT_EQ(Escape("\xed\xa0\x80"), R"(\xed\xa0\x80)");          // A surrogate.
  EXPECT_EQ(Escape("\xf4\x90\x80\x80"), R"(\xf4\x90\x80\x80)");  // Past U+10FFFF.
}

TEST(EscapeTest, TextCanBeUtf8WithoutBeingSafe) {
  for (const char* text : {"", "n\xc3\xa9", "\x1b\n", "\xef\xbb\xbf", "\xf4\x8f\xbf\xbf"}) {
    EXPECT_TRUE(IsUtf8(text)) << Escape(text);
  }
  for (const char* text : {"\x80", "a\xc3", "\xc0\xaf", "\xed\xa0\x80", "\xf4\x90\x80\x80"}) {
    EXPECT_FALSE(IsUtf8(text)) << Escape(text);
  }
}

TEST(EscapeTest, DifferentNamesNeverLookAlike) {
  std::mt19937 random(2);
  std::set<std::string> names, escaped;
  for (int i = 0; i < 20000; ++i) {
    const std::string name = RandomText(random, "\\\"nx1b\n\x1b\xc2\x9b\xa9", 5);
    names.insert(name);
    escaped.insert(Escape(name));
    ASSERT_EQ(Printable(Escape(name)), Escape(name));
  }
  EXPECT_EQ(names.size(), escaped.size());
}

TEST(NodeNamesTest, CaseAndTheDomainDoNotCount) {
  const NodeNames names({"n1", "n10", "GPU1.lab.example.org", "n1-ib", "login", "login.ext"});
  EXPECT_EQ(names.Respell("N1"), "n1");
  EXPECT_EQ(names.Respell("n1.example.org"), "n1");
  EXPECT_EQ(names.Respell("gpu1"), "GPU1.lab.example.org");
  EXPECT_EQ(names.Respell("gpu1.LAB"), "GPU1.lab.example.org");
  EXPECT_EQ(names.Respell("login"), "login");
  EXPECT_EQ(names.Respell("login.ext.example.org"), "login.ext");
}

TEST(NodeNamesTest, ASpellingThatFitsTwoNodesOrNoneIsLeftAlone) {
  const NodeNames names({"n1.a", "n1.b", "n20"});
  for (const char* spelling : {"n1", "n1.c", "n2", "n200", "", ".", "n"}) {
    EXPECT_EQ(names.Find(spelling), nullptr) << spelling;
    EXPECT_EQ(names.Respell(spelling), spelling);
  }
}

}  // namespace
}  // namespace xrcm
