// The clock and the quantiles that every benchmark uses.
#ifndef BENCH_STATISTICS_H_
#define BENCH_STATISTICS_H_

#include <algorithm>
#include <chrono>
#include <vector>

namespace xrcm::bench {

// In seconds. The processes of one machine agree on it.
inline double Now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

template <typename Work>
double SecondsFor(Work&& work) {
  const double start = Now();
  work();
  return Now() - start;
}

// Interpolates between the two nearest samples, of which there must be at least one.
inline double Quantile(std::vector<double> samples, double fraction) {
  std::ranges::sort(samples);
  const double position = fraction * static_cast<double>(samples.size() - 1);
  const auto below = static_cast<size_t>(position);
  const double above = samples.at(std::min(below + 1, samples.size() - 1));
  return samples[below] + (above - samples[below]) * (position - static_cast<double>(below));
}

inline double Median(const std::vector<double>& samples) { return Quantile(samples, 0.5); }

}  // namespace xrcm::bench

#endif  // BENCH_STATISTICS_H_
