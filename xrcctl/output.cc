#include "xrcctl/output.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <cmath>
#include <ctime>
#include <iostream>

#include "base/escape.h"

namespace xrcm::ctl {
namespace {

// In characters, of valid UTF-8.
size_t Width(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
}

std::string ToJson(const google::protobuf::Message& message, bool indented) {
  google::protobuf::util::JsonPrintOptions options;
  options.add_whitespace = indented;
  options.always_print_primitive_fields = true;
  options.preserve_proto_field_names = true;
  std::string json;
  // It fails only on a type that is not linked in.
  google::protobuf::util::MessageToJsonString(message, &json, options);
  return json;
}

}  // namespace

std::vector<std::string> FormatTable(const std::vector<Row>& rows) {
  const auto shown = [](const std::string& cell) { return cell.empty() ? "-" : Printable(cell); };
  std::vector<size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], Width(shown(row[i])));
  }
  std::vector<std::string> lines;
  for (const Row& row : rows) {
    std::string& line = lines.emplace_back();
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string cell = shown(row[i]);
      line += cell;
      if (i + 1 < row.size()) line.append(widths[i] - Width(cell) + 2, ' ');
    }
  }
  return lines;
}

void PrintTable(const std::vector<Row>& rows) {
  for (const std::string& line : FormatTable(rows)) std::cout << line << '\n';
}

void DropEmptyColumns(std::vector<Row>& rows, size_t first) {
  for (size_t column = rows.front().size(); column-- > first;) {
    const auto filled = [column](const Row& row) {
      return column < row.size() && !row[column].empty();
    };
    if (std::any_of(rows.begin() + 1, rows.end(), filled)) continue;
    for (Row& row : rows) {
      if (column < row.size()) row.erase(row.begin() + static_cast<std::ptrdiff_t>(column));
    }
  }
}

void PrintJson(const google::protobuf::Message& message) { std::cout << ToJson(message, true); }

void PrintJsonLine(const google::protobuf::Message& message) {
  std::cout << ToJson(message, false) << '\n';
}

std::string Word(std::string_view text) {
  const bool bare = text != "-" && text.find(' ') == text.npos && Escape(text) == text;
  return bare ? std::string(text) : Quote(text);
}

std::string Count(uint64_t count, const std::string& noun) {
  return std::to_string(count) + " " + noun + (count == 1 ? "" : "s");
}

std::string Abridge(const std::vector<std::string>& items) {
  constexpr std::ptrdiff_t kShown = 4;
  const std::ptrdiff_t rest = std::ssize(items) - kShown;
  if (rest <= 0) return absl::StrJoin(items, ",");
  return absl::StrCat(absl::StrJoin(items.begin(), items.begin() + kShown, ","), ",+", rest);
}

std::string FormatRanges(const std::set<uint32_t>& numbers) {
  std::vector<std::string> ranges;
  for (auto at = numbers.begin(); at != numbers.end();) {
    const uint32_t first = *at;
    uint32_t last = first;
    while (++at != numbers.end() && *at == last + 1) ++last;
    ranges.push_back(first == last ? absl::StrCat(first) : absl::StrCat(first, "-", last));
  }
  return Abridge(ranges);
}

std::string FormatAmount(double amount) {
  static constexpr const char* kPrefixes[] = {"", "k", "M", "G", "T", "P", "E"};
  size_t power = 0;
  for (; amount >= 999.5 && power + 1 < std::size(kPrefixes); ++power) amount /= 1000;
  const bool with_tenths = amount < 9.95 && (power > 0 || amount != std::floor(amount));
  return absl::StrFormat("%.*f%s", with_tenths ? 1 : 0, amount, kPrefixes[power]);
}

std::string FormatTime(int64_t unix_seconds) {
  const std::time_t time = unix_seconds;
  std::tm parts{};
  gmtime_r(&time, &parts);
  char text[64];
  return {text, std::strftime(text, sizeof(text), "%FT%TZ", &parts)};
}

std::string FormatAge(uint64_t milliseconds) {
  const uint64_t seconds = milliseconds / 1000, minutes = seconds / 60, hours = minutes / 60;
  if (minutes == 0) return absl::StrFormat("%ds", seconds);
  if (hours == 0) return absl::StrFormat("%dm%02ds", minutes, seconds % 60);
  if (hours < 24) return absl::StrFormat("%dh%02dm", hours, minutes % 60);
  return absl::StrFormat("%dd%02dh", hours / 24, hours % 24);
}

}  // namespace xrcm::ctl
