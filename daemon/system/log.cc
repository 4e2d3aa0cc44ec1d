#include "daemon/system/log.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>

#include "base/escape.h"

namespace xrcm::daemon {
namespace {

constexpr int kLinesPerWindow = 10;
constexpr std::chrono::seconds kWindow{10};

struct Topic {
  std::chrono::steady_clock::time_point window_ends;
  int lines = 0;
};

std::atomic<Severity> threshold = Severity::kInfo;
std::mutex topics_mutex;
std::map<std::string, Topic> topics;

void WriteLine(Severity severity, const std::string& text) {
  // The journal takes its priorities from these prefixes.
  static constexpr const char* kForJournal[] = {"<7>", "<6>", "<4>", "<3>"};
  static constexpr const char* kForPeople[] = {"debug: ", "info: ", "warning: ", "error: "};
  static const char* const* prefixes = std::getenv("JOURNAL_STREAM") ? kForJournal : kForPeople;
  std::fputs((prefixes[static_cast<int>(severity)] + Printable(text) + "\n").c_str(), stderr);
}

void StartWindowIfDue(const std::string& name, Topic& topic) {
  const auto now = std::chrono::steady_clock::now();
  if (now < topic.window_ends) return;
  if (topic.lines > kLinesPerWindow) {
    WriteLine(Severity::kWarning, "left out " + std::to_string(topic.lines - kLinesPerWindow) +
                                      " more lines about " + Quote(name));
  }
  topic = {now + kWindow};
}

}  // namespace

void SetLogThreshold(Severity least) { threshold = least; }

void Log(Severity severity, const char* topic, const std::string& text) {
  if (severity < threshold) return;
  if (topic) {
    const std::lock_guard lock(topics_mutex);
    Topic& recent = topics[topic];
    StartWindowIfDue(topic, recent);
    if (++recent.lines > kLinesPerWindow) return;
  }
  WriteLine(severity, text);
}

void ReportSuppressedLines() {
  const std::lock_guard lock(topics_mutex);
  for (auto& [name, topic] : topics) StartWindowIfDue(name, topic);
}

void Fatal(const Error& error) {
  WriteLine(Severity::kError, error.message);
  _exit(1);
}

}  // namespace xrcm::daemon
