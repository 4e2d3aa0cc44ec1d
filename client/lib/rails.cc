#include "client/lib/rails.h"

#include <algorithm>

#include "base/escape.h"
#include "base/try.h"
#include "client/lib/host/shared_threads.h"
#include "client/lib/names.h"
#include "client/lib/rpc/daemon.h"
#include "proto/constants.h"

namespace xrcm::client {
namespace {

constexpr char kAllRails[] = "all";

const xrcm_rail* FindRail(const std::vector<xrcm_rail>& rails, const std::string& name) {
  const auto found = std::ranges::find(rails, name, [](const auto& rail) { return &rail.name[0]; });
  return found != rails.end() ? &*found : nullptr;
}

Error NoSuchRail(const std::vector<xrcm_rail>& rails, const std::string& name) {
  std::string known;
  for (const xrcm_rail& rail : rails) known += (known.empty() ? "" : ", ") + Quote(rail.name);
  return {ENODEV, "this node has no rail " + Quote(name) + "; it has " + known +
                      ". Check XRCM_RAIL, and the [[rail]] entries of xrcmd.toml"};
}

Result<std::vector<xrcm_rail>> SelectRails(std::vector<xrcm_rail> rails, const std::string& text) {
  // A rail's own name comes first, even if it is "all".
  if (const xrcm_rail* named = FindRail(rails, text)) return std::vector{*named};
  if (text.empty() || text == kAllRails) return rails;
  std::vector<xrcm_rail> selected;
  for (size_t start = 0; start <= text.size();) {
    const std::string name = text.substr(start, text.find(',', start) - start);
    start += name.size() + 1;
    if (name.empty() || FindRail(selected, name) != nullptr) {
      return Error{EINVAL, "the list of rails " + Quote(text) +
                               (name.empty() ? " has an empty name" : " repeats " + Quote(name)) +
                               ". Check XRCM_RAIL"};
    }
    const xrcm_rail* const rail = FindRail(rails, name);
    if (rail == nullptr) return NoSuchRail(rails, name);
    selected.push_back(*rail);
  }
  return selected;
}

Deadline DeadlineFor(const xrcm_options& options) {
  return Clock::now() +
         Milliseconds(options.timeout_ms != 0 ? options.timeout_ms : protocol::kDefaultTimeoutMs);
}

}  // namespace

Result<xrcm_node_info> QueryNode(const xrcm_options& options) {
  XRCM_ASSIGN_OR_RETURN(SharedThreads threads, SharedThreads::Acquire());
  return AskForNode(SocketPath(options.socket), threads.loop(), DeadlineFor(options));
}

Result<std::vector<xrcm_rail>> ListRails(const xrcm_options& options) {
  XRCM_ASSIGN_OR_RETURN(SharedThreads threads, SharedThreads::Acquire());
  XRCM_ASSIGN_OR_RETURN(
      std::vector<xrcm_rail> rails,
      AskForRails(SocketPath(options.socket), threads.loop(), DeadlineFor(options)));
  if (rails.empty()) return Error{EPROTO, "xrcmd lists no rail"};
  return SelectRails(std::move(rails), OptionOrVariable(options.rail, "XRCM_RAIL"));
}

// A job may set XRCM_RAIL for its MPI, and also run programs that use one rail. They take the first
// that it names, working or not, so that all nodes take the same.
Result<std::string> ChooseRail(const xrcm_options& options) {
  std::string rail = OptionOrVariable(options.rail, "XRCM_RAIL");
  const bool from_variable = options.rail == nullptr || *options.rail == '\0';
  if (from_variable && (rail == kAllRails || rail.find(',') != std::string::npos)) {
    XRCM_ASSIGN_OR_RETURN(const std::vector<xrcm_rail> rails, ListRails(options));
    rail = rails.front().name;
  }
  if (!rail.empty()) XRCM_RETURN_IF_ERROR(CheckName("rail", rail));
  return rail;
}

}  // namespace xrcm::client
