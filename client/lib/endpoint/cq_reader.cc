#include "client/lib/endpoint/cq_reader.h"

namespace xrcm::client {

int CqReader::ReadRest(xrcm_completion* out, int max, int taken) {
  for (bool more = true;;) {
    if (repairer_.has_closing_connections()) repairer_.EndDrainedConnections();
    if (!more || taken == max) return taken;
    const Batch batch = ReadBatch(cq_, connections_, repairer_, out + taken, max - taken);
    if (batch.taken < 0) return taken == 0 ? batch.taken : taken;
    taken += batch.taken;
    more = batch.more;
  }
}

// mlx5 leaves the completions of a destroyed XRC SRQ in the CQ. Each fails the poll that meets it,
// and that loses whatever else the call had taken, so this takes one at a time.
void CqReader::SetAllAside() {
  for (int left = cq_->cqe; left >= 0; --left) {
    xrcm_completion done;
    const int count = ReadRest(&done, 1, 0);
    if (count == 0) break;
    if (count > 0) verdicts_.SetAside(done);
  }
}

}  // namespace xrcm::client
