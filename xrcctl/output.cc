#include "xrcctl/output.h"

#include <absl/strings/str_format.h>
#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <ctime>
#include <iostream>

#include "base/escape.h"

namespace xrcm::ctl {
namespace {

// In characters, of valid UTF-8.
size_t Width(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
}

}  // namespace

void PrintTable(const std::vector<Row>& rows) {
  const auto shown = [](const std::string& cell) { return cell.empty() ? "-" : Printable(cell); };
  std::vector<size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], Width(shown(row[i])));
  }
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string cell = shown(row[i]);
      std::cout << cell
                << (i + 1 < row.size() ? std::string(widths[i] - Width(cell) + 2, ' ') : "");
    }
    std::cout << '\n';
  }
}

void PrintJson(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.add_whitespace = true;
  options.always_print_primitive_fields = true;
  options.preserve_proto_field_names = true;
  std::string json;
  // It fails only on a type that is not linked in.
  google::protobuf::util::MessageToJsonString(message, &json, options);
  std::cout << json;
}

std::string Word(std::string_view text) {
  const bool bare = text != "-" && text.find(' ') == text.npos && Escape(text) == text;
  return bare ? std::string(text) : Quote(text);
}

std::string Count(uint64_t count, const std::string& noun) {
  return std::to_string(count) + " " + noun + (count == 1 ? "" : "s");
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
