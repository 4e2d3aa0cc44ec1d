// Decides which of several rails one channel uses. The channel's ordered traffic takes its
// *current* rail. This picks the next when that fails, probes the rails that the channel would
// prefer, and stripes transfers over those that work. A channel makes its selector when it first
// needs one. Used under the domain's lock.

#ifndef PROVIDER_CHANNEL_RAIL_SELECTOR_H_
#define PROVIDER_CHANNEL_RAIL_SELECTOR_H_

#include <list>

#include "provider/channel/side_path.h"
#include "provider/channel/striped_transfer.h"

namespace xrcm::ofi {

// The open rail with the best preference.
Rail& PreferredRail(const std::vector<Rail*>& rails);

class RailSelector {
 public:
  RailSelector(Channel& channel, const ChannelOptions& options);

  // Takes the next step in probing the rails that are of use beside the current one.
  void ProbeOtherRails(const Rail& current, TimePoint now);
  bool HasBetterRail(const Rail& current) const;
  // Splits and submits the transfer. False if only the current rail could carry it.
  bool TryToStripe(TransferRequest& transfer, const Rail& current);

  // The rest need the channel to have nothing in flight.

  void NoteFailure(const Rail& current, bool peer_lacks_rail);
  // The path to move to, which may be connected already.
  Path TakeNextPath(const Rail& current);
  void CloseSidePaths();

 private:
  Channel& channel_;
  const ChannelOptions& options_;
  std::list<SidePath> sides_;  // One for each rail. That of the current one is closed.
  StripedTransfer::Owner transfers_;
  bool has_striped_ = false;  // Until then, only better rails are worth a connection.
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_CHANNEL_RAIL_SELECTOR_H_
