// host_probe SCENARIO: what libxrcm does to its process, and what it bears there. Each scenario
// prints its findings as JSON, or fails with the library's sentence.
#include <dirent.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <thread>

#include "tests/cluster/host/job.h"
#include "tests/cluster/host/shortage.h"
#include "xrcm/client.h"

namespace xrcm::probe {
namespace {

using Json = nlohmann::json;
namespace fs = std::filesystem;

constexpr EndpointOptions kSmallEndpoint{.depth = 4, .cq_entries = 16};

// Whether each thread sleeps, and how often it has, by name and id. It leaves out this one and the
// device's.
Json OtherThreads() {
  Json sleeps = Json::object();
  for (const fs::path& task : fs::directory_iterator("/proc/self/task")) {
    std::map<std::string, std::string> status;
    std::ifstream file(task / "status");
    for (std::string key, value; std::getline(file >> key >> std::ws, value);) status[key] = value;
    // A thread that has been joined can still be listed for a moment, without its memory.
    if (!status.contains("VmSize:") || status["Name:"] == "softhca") continue;
    if (std::stoi(task.filename()) == gettid()) continue;
    sleeps[status["Name:"] + " " + task.filename().string()] = {
        {"asleep", status["State:"].starts_with('S')},
        {"count", status["voluntary_ctxt_switches:"]}};
  }
  return sleeps;
}

long OpenDescriptors() { return std::ranges::distance(fs::directory_iterator("/proc/self/fd")); }

Json CountThreads() {
  // The device keeps a few descriptors from its first use on.
  Require(RunJob("first", true), "run a job");
  Json found = {{"descriptors_before", OpenDescriptors()}};
  {
    std::vector<Domain> domains;
    std::vector<Queue> queues;
    std::vector<Endpoint> endpoints;
    for (int number = 0; number < 70; ++number) {
      if (number % 14 == 0) {
        domains.push_back(Domain::Open({.name = "job" + std::to_string(number)}).value());
        queues.push_back(domains.back().CreateQueue({.depth = 4}).value());
        queues.back().Publish(0).value();
      }
      endpoints.push_back(domains.back().CreateEndpoint(kSmallEndpoint).value());
      Require(WriteTo(endpoints.back().get(), {xrcm_node(domains.back().get())}, false), "write");
    }
    found["descriptors"] = OpenDescriptors();
    // A thread may not have gone back to sleep yet after the last connect.
    const auto is_asleep = [](const Json& thread) { return thread["asleep"] == true; };
    for (Json now;
         (now = OtherThreads()) != found["busy"] || !std::all_of(now.begin(), now.end(), is_asleep);
         usleep(100'000)) {
      found["busy"] = now;
    }
    sleep(2);
    found["idle"] = OtherThreads();
  }
  found["closed"] = OtherThreads();
  found["descriptors_after"] = OpenDescriptors();
  return found;
}

// The job's errno with 0, 1, 2, ... descriptors to spare, until it succeeds.
Json RunShortOfDescriptors() {
  Require(RunJob("first", true), "run a job");
  const rlimit few{64, 64};
  setrlimit(RLIMIT_NOFILE, &few);
  std::vector<int> taken;
  for (int fd; (fd = open("/dev/null", O_RDONLY)) >= 0;) taken.push_back(fd);
  Json codes;
  for (int code = -1; code != 0 && !taken.empty(); taken.pop_back()) {
    codes.push_back(code = RunJob("job", false));
    close(taken.back());
  }
  for (const int fd : taken) close(fd);
  return codes;
}

// The job's errno if the library can start no thread, one, or two.
Json RunShortOfThreads() {
  Json codes;
  for (const int allowed : {0, 1, 2}) {
    LimitThreads(allowed);
    codes.push_back(RunJob("job", false));
  }
  return codes;
}

// Fails each of a job's allocations in turn, alone or with the next few. Counts each errno.
Json RunShortOfMemory() {
  std::map<std::string, int> outcomes;
  for (const auto& [may_block, refused] : {std::pair(true, 1), std::pair(false, 3)}) {
    for (int allowed = 0;; ++allowed) {
      LimitAllocations(allowed, refused);
      const int code = RunJob("job", may_block);
      if (!LiftAllocationLimit()) break;
      ++outcomes[std::to_string(code)];
      if (code != ENOMEM) Require(code, std::to_string(allowed).c_str());
    }
  }
  Require(RunJob("job", false), "run a job afterwards");
  return outcomes;
}

// Each child's exit status. Another thread runs jobs all the while, and so may hold any of the
// library's locks at a fork.
Json RunInChildren() {
  Domain domain = Domain::Open({.name = "job"}).value();
  Queue queue = domain.CreateQueue({.depth = 4}).value();
  Endpoint endpoint = domain.CreateEndpoint(kSmallEndpoint).value();
  queue.Publish(0).value();
  const xrcm_address self{xrcm_node(domain.get())};
  Require(WriteTo(endpoint.get(), self, false), "write before the forks");
  std::jthread busy([](const std::stop_token& stop) {
    while (!stop.stop_requested()) Require(RunJob("busy", false), "run another job");
  });
  Json statuses;
  for (int round = 0; round < 10; ++round) {
    if (const pid_t child = fork(); child != 0) {
      int status = 0;
      waitpid(child, &status, 0);
      statuses.push_back(status);
      continue;
    }
    Require(RunJob(round % 2 == 0 ? "job" : "other", round % 4 < 2), "run a job in the child");
    Require(WriteTo(endpoint.get(), self, true) == ECHILD ? 0 : EINVAL,
            "use the parent's endpoint");
    _exit(0);
  }
  Require(WriteTo(endpoint.get(), self, false), "write after the forks");
  return statuses;
}

// One thread closes a domain as soon as it can, while others destroy its queue and its endpoint.
// Whole jobs start and end the shared threads meanwhile. Gives how often the close was too early.
Json RaceWithClose() {
  std::jthread other_jobs([](const std::stop_token& stop) {
    for (bool block = false; !stop.stop_requested(); block = !block) {
      Require(RunJob("other", block), "run another job");
    }
  });
  int refusals = 0;
  for (int round = 0; round < 40; ++round) {
    xrcm_domain* domain = nullptr;
    xrcm_queue* queue = nullptr;
    Require(xrcm_open_domain("job", O_CREAT, nullptr, &domain), "open");
    Require(xrcm_create_queue(domain, nullptr, &queue), "create a queue");
    Require(xrcm_publish(queue, 0, 0, nullptr, 0), "publish");
    std::atomic<int> writers = 2;
    std::vector<std::jthread> threads;
    for (const bool block : {false, true}) {
      xrcm_endpoint* endpoint = nullptr;
      Require(xrcm_create_endpoint(domain, nullptr, &endpoint), "create an endpoint");
      threads.emplace_back([=, &writers] {
        Require(WriteTo(endpoint, {xrcm_node(domain)}, block), "write");
        const bool last = --writers == 0;
        Require(xrcm_destroy_endpoint(endpoint), "destroy an endpoint");
        if (last) Require(xrcm_destroy_queue(queue), "destroy the queue");
      });
    }
    int code = 0;
    for (; (code = xrcm_close_domain(domain)) == EBUSY; std::this_thread::yield()) ++refusals;
    Require(code, "close");
  }
  return refusals;
}

}  // namespace
}  // namespace xrcm::probe

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  using namespace xrcm::probe;
  const std::map<std::string, Json (*)()> scenarios = {
      {"threads", CountThreads},         {"no-descriptors", RunShortOfDescriptors},
      {"no-threads", RunShortOfThreads}, {"no-memory", RunShortOfMemory},
      {"fork", RunInChildren},           {"races", RaceWithClose}};
  std::cout << scenarios.at(argc == 2 ? argv[1] : "")() << "\n";
}
