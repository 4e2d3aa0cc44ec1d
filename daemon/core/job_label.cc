#include "daemon/core/job_label.h"

#include <charconv>

#include "base/escape.h"

namespace xrcm::daemon {
namespace {

constexpr size_t kJobNameBytes = 128;
constexpr size_t kLongestCharacter = 4;

uint32_t FindJobInDomainName(std::string_view name) {
  constexpr std::string_view kSrunPrefix = "slurm.pmix.";
  if (name.starts_with(kSrunPrefix)) name.remove_prefix(kSrunPrefix.size());
  uint32_t job = 0;
  const char* end = name.data() + name.size();
  const char* rest = std::from_chars(name.data(), end, job).ptr;
  return rest != end && *rest == '.' && !name.starts_with('0') ? job : 0;
}

}  // namespace

JobLabel ReadLabel(const v1::JobLabels& labels, std::string_view domain_name) {
  return {.job = labels.job() != 0 ? labels.job() : FindJobInDomainName(domain_name),
          .mpi_rank = labels.has_mpi_rank() ? std::optional(labels.mpi_rank()) : std::nullopt};
}

v1::JobLabels ToProto(const JobLabel& label) {
  v1::JobLabels labels;
  WriteLabel(label, labels);
  return labels;
}

std::string ShortenJobName(std::string_view name) {
  // The cut may fall within a character.
  for (size_t dropped = 0; dropped < kLongestCharacter; ++dropped) {
    const std::string_view start = name.substr(0, kJobNameBytes - dropped);
    if (IsUtf8(start)) return std::string(start);
  }
  return ShortenJobName(Printable(name.substr(0, kJobNameBytes)));
}

}  // namespace xrcm::daemon
