// How the benchmarks print their figures.
#ifndef BENCH_REPORT_H_
#define BENCH_REPORT_H_

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <string>

namespace xrcm::bench {

using Json = nlohmann::ordered_json;

// To four significant digits, which is more than any of these measurements has.
inline double Rounded(double value) {
  if (value == 0 || !std::isfinite(value)) return value;
  char text[32];
  std::snprintf(text, sizeof(text), "%.4g", value);
  return std::strtod(text, nullptr);
}

// As one line of JSON, or as a line for each key.
inline void PrintFigures(const Json& figures, bool json) {
  if (json) {
    std::puts(figures.dump().c_str());
    return;
  }
  int width = 0;
  for (const auto& [key, value] : figures.items()) width = std::max<int>(width, key.size());
  for (const auto& [key, value] : figures.items()) {
    const std::string text = value.is_string() ? value.get<std::string>() : value.dump();
    std::printf("%-*s  %s\n", width, key.c_str(), text.c_str());
  }
}

// Progress goes to standard error, so that standard output holds only the result.
inline void Say(const std::string& message) {
  std::fprintf(stderr, "xrcm-bench: %s\n", message.c_str());
}

}  // namespace xrcm::bench

#endif  // BENCH_REPORT_H_
