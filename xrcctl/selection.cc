#include "xrcctl/selection.h"

#include <absl/strings/match.h>
#include <absl/strings/str_join.h>

#include "base/escape.h"
#include "base/try.h"
#include "xrcctl/words.h"

namespace xrcm::ctl {
namespace {

Result<std::string> ParseState(const std::string& text, const std::vector<std::string>& states) {
  for (const std::string& state : states) {
    if (absl::EqualsIgnoreCase(state, text)) return state;
  }
  return Error{kUsage, Quote(text) + " is not a state; there are: " + absl::StrJoin(states, ", ")};
}

}  // namespace

Result<Selection> ParseSelection(const Invocation& invocation, std::string_view states) {
  XRCM_ASSIGN_OR_RETURN(const auto pairs, ParsePairs(invocation));
  Selection selection;
  v1::Filter& filter = selection.filter;
  for (const auto& [key, value] : pairs) {
    if (key == "domain") {
      filter.set_domain(value);
    } else if (key == "rail") {
      filter.set_rail(value);
    } else if (key == "node") {
      filter.set_node(value);
    } else if (key == "prefix") {
      selection.prefix = value;
    } else if (key == "state") {
      XRCM_ASSIGN_OR_RETURN(selection.state, ParseState(value, Split(states)));
    } else if (key == "job") {
      XRCM_ASSIGN_OR_RETURN(const uint32_t job, ParseJob(value));
      filter.set_job(job);
    } else if (key == "uid") {
      XRCM_ASSIGN_OR_RETURN(const uint32_t uid, ParseUser(value));
      filter.set_uid(uid);
    } else {
      XRCM_ASSIGN_OR_RETURN(const uint32_t number, ParseNumber(value, key));
      if (key == "pid") filter.set_pid(number);
      if (key == "qpn") filter.set_qpn(number);
      if (key != "rank") continue;
      // Each list reads the one that applies to it.
      filter.set_rank(number);
      filter.set_mpi_rank(number);
    }
  }
  // Protobuf checks its strings only when it parses them.
  const google::protobuf::LogSilencer silence;
  if (!v1::Filter().ParseFromString(filter.SerializeAsString())) {
    return Error{kUsage, "a name must be UTF-8"};
  }
  return selection;
}

}  // namespace xrcm::ctl
