#include "provider/channel/side_path.h"

#include <algorithm>

#include "provider/channel/channel.h"

namespace xrcm::ofi {
namespace {

constexpr std::chrono::milliseconds kShortestSidePause(200);
constexpr std::chrono::milliseconds kLongestSidePause(3200);
constexpr std::chrono::milliseconds kLongestPauseForMissingRail(12'800);
// A rail can deliver probes and drop long packets, so a delivery does not shorten the pause. Only
// this long without a failure does.
constexpr std::chrono::seconds kTimeToForgiveFailure(30);

}  // namespace

void SidePath::Advance(TimePoint now) {
  if (in_flight_ != 0) return;
  if (path_.IsPeerGone()) Close();
  if (works_ || rail().rail_id().generation == 0 || now < failed_at_ + pause_) return;
  RailStatus status = path_.connected() ? RailStatus::kOk : path_.Connect(channel_.address());
  if (status == RailStatus::kOk) {
    status = rail().PostProbe(path_.route(), probe_);
    if (status == RailStatus::kOk) return NotePosted(probe_);
    // The route stays, since the rail keeps trying to connect it.
    if (status == RailStatus::kLinkDown) return NoteFailure(now, /*peer_lacks_rail=*/false);
  }
  if (status == RailStatus::kBusy) return;
  Close();
  NoteFailure(now, status == RailStatus::kPeerGone);
}

void SidePath::NoteFailure(TimePoint now, bool peer_lacks_rail) {
  works_ = false;
  if (now > failed_at_ + kTimeToForgiveFailure) pause_ = {};
  failed_at_ = now;
  pause_ = std::clamp(pause_ * 2, kShortestSidePause,
                      peer_lacks_rail ? kLongestPauseForMissingRail : kLongestSidePause);
}

Path SidePath::TakePath() {
  works_ = false;
  return std::exchange(path_, Path(rail()));
}

void SidePath::Submit(TransferRequest& stripe) {
  stripe.channel = &channel_;
  waiting_.PushBack(&stripe);
  PostWaitingStripes();
}

void SidePath::NotePosted(Request& request) {
  request.side = this;
  ++in_flight_;
  channel_.NoteSidePost();
}

void SidePath::PostWaitingStripes() {
  while (!waiting_.empty()) {
    auto& stripe = static_cast<TransferRequest&>(*waiting_.front());
    const std::optional<Extent> extent = works_ ? path_.ExtentWithKeys(stripe) : std::nullopt;
    const RailStatus status = extent ? path_.PostTransfer(*extent, stripe) : RailStatus::kFailed;
    if (status == RailStatus::kBusy && in_flight_ != 0) return;
    waiting_.PopFront();
    if (status == RailStatus::kOk) {
      NotePosted(stripe);
    } else {
      if (status != RailStatus::kBusy) works_ = false;
      channel_.SubmitUnstriped(stripe);
    }
  }
}

void SidePath::OnDelivered(Request& request) {
  request.side = nullptr;
  --in_flight_;
  if (&request == &probe_) works_ = true;
  PostWaitingStripes();
}

void SidePath::OnUndelivered(Request& request, Verdict verdict, const char* detail, TimePoint now) {
  request.side = nullptr;
  --in_flight_;
  const bool is_probe = &request == &probe_;
  const bool rail_failed = verdict == Verdict::kUnknown || verdict == Verdict::kPeerGone;
  if (is_probe || (rail_failed && works_)) NoteFailure(now, verdict == Verdict::kPeerGone);
  if (is_probe) return;
  PostWaitingStripes();
  if (verdict == Verdict::kRejected) return request.OnEnded(channel_.RefusalOf(detail));
  ++channel_.traffic().resends;
  channel_.SubmitUnstriped(static_cast<TransferRequest&>(request));
}

}  // namespace xrcm::ofi
