// What xrcctl prints: aligned tables for people and JSON for programs. Text that a user chose
// never reaches the terminal raw.
#ifndef XRCCTL_OUTPUT_H_
#define XRCCTL_OUTPUT_H_

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace google::protobuf {
class Message;
}

namespace xrcm::ctl {

using Row = std::vector<std::string>;

// Prints rows, the heading included, in aligned columns. An empty cell shows as "-".
void PrintTable(const std::vector<Row>& rows);
// The same, as lines without their ends.
std::vector<std::string> FormatTable(const std::vector<Row>& rows);
// Drops the columns from `first` on that are empty in every row but the heading.
void DropEmptyColumns(std::vector<Row>& rows, size_t first);

void PrintJson(const google::protobuf::Message& message);
void PrintJsonLine(const google::protobuf::Message& message);

// A user's text as one word of a table: bare if that is unambiguous, else quoted and escaped.
std::string Word(std::string_view text);

// "1 domain", "2 domains".
std::string Count(uint64_t count, const std::string& noun);

// The first few, and a count of the rest: "a,b,c,d,+3".
std::string Abridge(const std::vector<std::string>& items);

// Abridged too: "0-3,8".
std::string FormatRanges(const std::set<uint32_t>& numbers);

// Three digits or so, with an SI prefix: "980", "1.2k", "34M".
std::string FormatAmount(double amount);

// "2031-05-17T08:30:00Z".
std::string FormatTime(int64_t unix_seconds);

// The two largest units: "12s", "4m05s", "3h20m", "6d02h".
std::string FormatAge(uint64_t milliseconds);

}  // namespace xrcm::ctl

#endif  // XRCCTL_OUTPUT_H_
