#include "client/lib/endpoint/send_sizes.h"

#include <algorithm>
#include <string>

namespace xrcm::client {
namespace {

// Every driver with XRC takes these, of which qedr is the narrowest. A trial costs about a
// millisecond of the adapter's firmware, for which all the ranks of a node would queue up.
bool IsModest(const xrcm_endpoint_options& sizes) {
  return sizes.depth <= 1024 && sizes.max_sge <= 4 && sizes.max_inline <= 256;
}

class Trials {
 public:
  Trials(const verbs::Context& context, const verbs::Pd& pd, const verbs::Cq& cq)
      : context_(context), pd_(pd), cq_(cq) {}

  // A lack of QPs or of locked memory may pass, so it is left for a connect to report.
  bool Fits(const xrcm_endpoint_options& sizes) const {
    const Result<verbs::SendQp> qp = verbs::SendQp::Create(context_, pd_, cq_, SendQpSizes(sizes));
    // A provider's arithmetic may wrap around for a huge size, and grant a small one.
    return qp.ok() ? qp->capacities().max_inline_data >= sizes.max_inline : qp.code() != EINVAL;
  }

  // For sizes that do not fit: the largest value of `field` with which they do, or 0.
  uint32_t Largest(xrcm_endpoint_options sizes, uint32_t xrcm_endpoint_options::* field) const {
    uint32_t fits = 0;
    for (uint32_t refused = sizes.*field; refused - fits > 1;) {
      sizes.*field = fits + (refused - fits) / 2;
      (Fits(sizes) ? fits : refused) = sizes.*field;
    }
    return fits;
  }

 private:
  const verbs::Context& context_;
  const verbs::Pd& pd_;
  const verbs::Cq& cq_;
};

}  // namespace

verbs::SendQpOptions SendQpSizes(const xrcm_endpoint_options& options) {
  // One more entry than the caller's depth, for the empty write that ForceCompletion posts.
  return {options.depth + 1, options.max_sge, options.max_inline};
}

// As in libmlx5, whose requests are the largest.
size_t SendEntryBytes(const xrcm_endpoint_options& options) {
  constexpr size_t kHeaders = 212, kBlock = 64;
  const size_t data = std::max<size_t>(options.max_inline, options.max_sge * sizeof(ibv_sge));
  return (kHeaders + data + kBlock - 1) / kBlock * kBlock;
}

Status CheckSendQpSizes(const verbs::Context& context, const verbs::Pd& pd, const verbs::Cq& cq,
                        const xrcm_endpoint_options& options) {
  const Trials trials(context, pd, cq);
  if (IsModest(options) || trials.Fits(options)) return {};

  const auto too_large = [&](const std::string& name, uint32_t xrcm_endpoint_options::* field,
                             const xrcm_endpoint_options& refused, const std::string& given = "") {
    return Error{EINVAL, "endpoint " + name + " " + std::to_string(options.*field) +
                             " is outside what " + context.name() + " allows" + given + ": 1 to " +
                             std::to_string(trials.Largest(refused, field))};
  };
  // The size of one request comes first, since it decides how many fit in the queue.
  xrcm_endpoint_options one{.depth = 1, .max_sge = options.max_sge};
  if (!trials.Fits(one)) return too_large("max_sge", &xrcm_endpoint_options::max_sge, one);
  one.max_inline = options.max_inline;
  if (!trials.Fits(one)) return too_large("max_inline", &xrcm_endpoint_options::max_inline, one);
  return too_large("depth", &xrcm_endpoint_options::depth, options,
                   " with max_inline " + std::to_string(options.max_inline) + " and max_sge " +
                       std::to_string(options.max_sge));
}

}  // namespace xrcm::client
