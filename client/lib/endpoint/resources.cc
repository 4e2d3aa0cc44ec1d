#include "client/lib/endpoint/resources.h"

#include <algorithm>

#include "base/try.h"
#include "client/lib/endpoint/send_sizes.h"
#include "client/lib/names.h"

namespace xrcm::client {
namespace {

// With the entry that the library keeps for itself, these fill rings of 128, 8 and 4 KiB on mlx5.
constexpr RingSize::Choices kDefaultDepths{255, 24, 11};
constexpr uint32_t kDefaultInlineBytes = 64;
constexpr RingSize::Choices kDefaultCqEntries{4096, 1023, 255};
constexpr size_t kCqEntryBytes = 64;

// For a CQ of the endpoint's own. It does not shrink below a depth that the caller has asked for.
RingSize::Choices CqChoices(const xrcm_endpoint_options& asked) {
  if (asked.cq_entries != 0) return RingSize::Choices::Exactly(asked.cq_entries);
  const auto [full, reduced, least] = kDefaultCqEntries;
  return {full, std::clamp(asked.depth, reduced, full), std::clamp(asked.depth, least, full)};
}

RingSize::Choices DepthChoices(const xrcm_endpoint_options& asked) {
  RingSize::Choices depths =
      asked.depth == 0 ? kDefaultDepths : RingSize::Choices::Exactly(asked.depth);
  if (asked.reduced_depth != 0) {
    depths.least = depths.reduced = std::min(asked.reduced_depth, depths.full);
  }
  if (asked.least_depth != 0) depths.least = std::min(asked.least_depth, depths.reduced);
  return depths;
}

}  // namespace

Result<EndpointResources> EndpointResources::Create(Domain& domain, xrcm_endpoint_options options) {
  if (Environment("MLX5_SINGLE_THREADED") == "1") {
    return Error{EINVAL,
                 "create endpoint: MLX5_SINGLE_THREADED turns off the locks that the library's "
                 "own thread needs; unset it"};
  }
  XRCM_RETURN_IF_ERROR(domain.Alive());
  RingSize cq_size =
      options.cq == nullptr ? RingSize(CqChoices(options), kCqEntryBytes) : RingSize();
  const RingSize::Choices depths = DepthChoices(options);
  options.depth = depths.full;
  options.reduced_depth = depths.reduced;
  options.least_depth = depths.least;
  if (options.max_sge == 0) options.max_sge = 1;
  if (options.max_inline == 0) options.max_inline = kDefaultInlineBytes;
  XRCM_ASSIGN_OR_RETURN(verbs::Pd pd, domain.ChoosePd(options.pd));
  XRCM_ASSIGN_OR_RETURN(verbs::Cq cq, cq_size.Make([&](uint32_t entries) {
    return domain.ChooseCq(options.cq, entries);
  }));
  if (options.cq_entries == 0) {
    options.cq_entries = options.cq == nullptr ? cq_size.entries() : (options.cq->cqe + 1) / 2;
  }
  if (options.cq_entries > static_cast<uint32_t>(cq.depth())) {
    return Error{EINVAL, "create endpoint: cq_entries is " + std::to_string(options.cq_entries) +
                             ", but the CQ holds " + std::to_string(cq.depth())};
  }
  XRCM_RETURN_IF_ERROR(CheckSendQpSizes(domain.context(), pd, cq, options));
  options.pd = pd.get();
  options.cq = cq.get();
  return EndpointResources{options, std::move(pd), std::move(cq), std::move(cq_size), depths};
}

Result<verbs::SendQp> EndpointResources::CreateSendQp(const verbs::Context& context,
                                                      RingSize& depth) const {
  depth = RingSize(depths, SendEntryBytes(options));
  return depth.Make([&](uint32_t entries) {
    xrcm_endpoint_options sizes = options;
    sizes.depth = entries;
    return verbs::SendQp::Create(context, pd, cq, SendQpSizes(sizes));
  });
}

}  // namespace xrcm::client
