// Whether the device will make an endpoint's send QPs. A device states no limit for inline data,
// and its limit for the depth falls as requests grow, so only a trial can tell. Any thread.
#ifndef CLIENT_LIB_ENDPOINT_SEND_SIZES_H_
#define CLIENT_LIB_ENDPOINT_SEND_SIZES_H_

#include "verbs_core/qp.h"
#include "xrcm/xrcm.h"

namespace xrcm::client {

// Of each send QP of an endpoint whose defaults are filled in.
verbs::SendQpOptions SendQpSizes(const xrcm_endpoint_options& options);

// Roughly what a request takes in the send queue: enough to budget locked memory, not to refuse.
size_t SendEntryBytes(const xrcm_endpoint_options& options);

// EINVAL, naming the size that is too large and the most that would fit. Modest sizes cost no verb,
// and others one QP that is destroyed at once.
Status CheckSendQpSizes(const verbs::Context& context, const verbs::Pd& pd, const verbs::Cq& cq,
                        const xrcm_endpoint_options& options);

}  // namespace xrcm::client

#endif  // CLIENT_LIB_ENDPOINT_SEND_SIZES_H_
