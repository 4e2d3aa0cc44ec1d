#include "provider/channel/channel_table.h"

#include <algorithm>
#include <cstring>

#include "provider/common/log.h"

namespace xrcm::ofi {
namespace {

// In an all-to-all, every rank of the job can have a backlog.
constexpr int kChannelsPerProgress = 64;

Header HeaderOf(Bytes packet) {
  Header header;
  std::memcpy(&header, packet.data(), sizeof(header));
  return header;
}

Introduction IntroductionOf(const Address& address) {
  return {{.source = address.id, .kind = kIntroductionKind}, address};
}

}  // namespace

ChannelTable::ChannelTable(const ChannelOptions& options, Listener& listener)
    : context_{options, IntroductionOf(options.rails.front()->address())},
      listener_(listener),
      services_(*options.rails.front()) {}

Channel& ChannelTable::ChannelTo(const Address& address) {
  Channel* const channel = FindChannel(address.id);
  return channel != nullptr ? *channel : CreateChannel(address);
}

Channel* ChannelTable::FindChannel(uint64_t id) {
  if (latest_ != nullptr && latest_->address().id == id) return latest_;
  const auto found = channels_.find(id);
  return found != channels_.end() ? latest_ = found->second.get() : nullptr;
}

Channel* ChannelTable::FindServiceChannel(const Address& address) {
  if (address.is_service_name()) return services_.FindLive(address);
  auto placeholder = channels_.extract(address.ServiceName().id);
  if (!placeholder) return nullptr;
  placeholder.key() = address.id;
  Channel& channel = *channels_.insert(std::move(placeholder)).position->second;
  channel.SetAddress(address);
  services_.Add(channel);
  return &channel;
}

Channel& ChannelTable::CreateChannel(const Address& address) {
  if (Channel* const found = address.has_service() ? FindServiceChannel(address) : nullptr) {
    return *found;
  }
  Channel& channel =
      *channels_.emplace(address.id, listener_.CreateChannel(context_, address.id)).first->second;
  channel.SetAddress(address);
  services_.Add(channel);
  if (address.has_service()) listener_.OnServiceChannel(channel);
  // A rail that has broken may still pass on packets that had arrived before.
  if (broken_) channel.MarkGone(broken_.code, broken_.message);
  return channel;
}

bool ChannelTable::CancelMessage(const void* context) {
  Channel* channel = context_.waiting.front();
  while (channel != nullptr && !channel->CancelMessage(context)) {
    channel = channel->waiting_link.next;
  }
  return channel != nullptr;
}

bool ChannelTable::ProgressBriefly() {
  if (!pacer_.MaySkipFabric(context_.options.clock) || needs_progress()) return Progress();
  return PollLocalRail();
}

bool ChannelTable::PollLocalRail() {
  const bool busy = context_.options.local_rail->Poll(*this);
  if (busy) pacer_.NoteLocalWork();
  return busy;
}

bool ChannelTable::Progress() {
  const std::vector<Rail*>& rails = context_.options.rails;
  bool busy = rails.front()->Poll(*this);
  for (auto rail = rails.begin() + 1; rail != rails.end(); ++rail) [[unlikely]] {
    busy |= (*rail)->Poll(*this);
  }
  if (context_.options.local_rail != nullptr) {
    pacer_.NoteFabricPoll(busy);
    busy |= PollLocalRail();
  }
  if (!busy && !holding_.empty()) [[unlikely]] {
    SkipGaps();
    busy = true;
  }
  if (!context_.waiting.empty()) ServeWaitingChannels(/*rails_are_empty=*/!busy);
  return busy;
}

void ChannelTable::TakeEvents() {
  for (Rail* const rail : context_.options.rails) rail->TakeEvents(*this);
  if (context_.options.local_rail != nullptr) context_.options.local_rail->TakeEvents(*this);
}

void ChannelTable::Tick() {
  const TimePoint now = context_.options.clock();
  context_.tick_period = kNoTicks;
  for (Channel* channel = context_.ticking.front(); channel != nullptr;) {
    std::exchange(channel, channel->ticking_link.next)->Tick(now);
  }
}

void ChannelTable::ServeWaitingChannels(bool rails_are_empty) {
  auto& waiting = context_.waiting;
  Channel* const first = waiting.front();
  Channel* channel = first;
  for (int served = 0; channel != nullptr && served < kChannelsPerProgress; ++served) {
    // A peer may have sent an ack just before it closed, so a failure waits for empty rails.
    if (rails_are_empty && channel->has_failure_to_report()) ReportFailure(*channel);
    if (!channel->address().is_service_name()) [[likely]] {
      channel->PostBacklog();
    } else if (const std::optional<Address> found = services_.LookUp(*channel)) {
      ChannelTo(*found).PostBacklog();
    }
    std::exchange(channel, channel->waiting_link.next)->StopWaitingIfIdle();
  }
  // The next call starts where this one stopped. If it served them all, the first goes last: the
  // peers on one node share a QP, and the first in line would take all the room in it.
  if (channel == nullptr && first == waiting.front()) channel = first->waiting_link.next;
  while (channel != nullptr && waiting.front() != channel) waiting.PushBack(waiting.PopFront());
  if (rails_are_empty && gone_.size() >= forget_at_) ForgetGonePeers();
}

void ChannelTable::ReportFailure(Channel& channel) {
  // A broken endpoint gives up peers that are alive, and must still know their repeats.
  if (channel.gone() && !broken_ && !std::exchange(channel.listed_as_gone, true)) {
    FI_INFO(&provider, FI_LOG_EP_CTRL, "%s has gone\n", channel.address().ToString().c_str());
    gone_.push_back(&channel);
  }
  listener_.OnPeerFailed(channel, channel.FailBacklog());
}

// The rails are empty, so no packet of these peers is left to come, and none is held.
void ChannelTable::ForgetGonePeers() {
  const auto remembered = std::min(gone_.size(), context_.options.remembered_gone_peers);
  const auto old_end = gone_.end() - static_cast<ptrdiff_t>(remembered);
  const auto forget = [this](Channel* channel) {
    if (!channel->is_finished() || channel->IsReferenced()) return false;
    channel->StopTicks();
    services_.Remove(*channel);
    channels_.erase(uint64_t{channel->address().id});
    return true;
  };
  gone_.erase(std::remove_if(gone_.begin(), old_end, forget), old_end);
  latest_ = nullptr;
  // The more channels had to stay, the longer until they are looked at again.
  forget_at_ = gone_.size() + 1 + (gone_.size() - remembered) / 2;
}

// What the rails report.

void ChannelTable::OnPacket(Bytes packet) {
  if (packet.size() < sizeof(Header)) [[unlikely]] {
    FI_WARN_SPARSE(&provider, FI_LOG_EP_DATA, "dropped a packet of %zu bytes\n", packet.size());
    return;
  }
  const Header header = HeaderOf(packet);
  if (header.kind == kIntroductionKind) [[unlikely]]
    return OnIntroduction(packet);
  Channel* const sender = FindChannel(header.source);
  if (sender == nullptr) [[unlikely]] {
    FI_WARN_SPARSE(&provider, FI_LOG_EP_DATA, "dropped a packet from an unknown sender\n");
    return;
  }
  Channel& channel = *sender;
  channel.NotePacketFromPeer();
  ReorderBuffer& arrivals = channel.arrivals();
  const int32_t distance = arrivals.DistanceTo(header.sequence);
  if (distance != 1) [[unlikely]] {
    if (distance <= 0) return;
    // A single rail keeps the order, so there a gap never fills.
    if (context_.options.rails.size() > 1) {
      if (std::ranges::find(holding_, &channel) == holding_.end()) holding_.push_front(&channel);
      return arrivals.Hold(header.sequence, packet);
    }
  }
  arrivals.AdvanceTo(header.sequence);
  listener_.OnPacket(channel, header, packet.subspan(sizeof(header)));
  if (arrivals.holds_packets()) [[unlikely]]
    ReleaseHeldPackets(channel, /*skip_gaps=*/false);
}

void ChannelTable::OnIntroduction(Bytes packet) {
  const Address sender = packet.size() == sizeof(Introduction)
                             ? Address::At(packet.data() + offsetof(Introduction, address))
                             : Address{};
  if (!sender.valid() || sender.id != HeaderOf(packet).source) {
    FI_WARN_SPARSE(&provider, FI_LOG_EP_DATA, "dropped a malformed introduction\n");
    return;
  }
  ChannelTo(sender).WatchPeer();
}

// The rails are empty. What is missing before a held packet would have been on one of them by now,
// so its sender has given it up.
void ChannelTable::SkipGaps() {
  for (Channel* const channel : holding_) ReleaseHeldPackets(*channel, /*skip_gaps=*/true);
  holding_.clear();
}

void ChannelTable::ReleaseHeldPackets(Channel& channel, bool skip_gaps) {
  channel.arrivals().Release(skip_gaps, [&](Bytes packet) {
    listener_.OnPacket(channel, HeaderOf(packet), packet.subspan(sizeof(Header)));
  });
}

void ChannelTable::OnDelivered(RailRequest& posted) {
  auto& request = static_cast<Request&>(posted);
  request.channel->OnDelivered(request);
}

void ChannelTable::OnUndelivered(RailRequest& posted, Verdict verdict, const char* detail) {
  auto& request = static_cast<Request&>(posted);
  request.channel->OnUndelivered(request, verdict, detail);
}

void ChannelTable::OnPeerGone(uint64_t peer_id) {
  if (Channel* const channel = FindChannel(peer_id)) channel->MarkGone();
}

void ChannelTable::OnEventsMissed() {
  for (const auto& [id, channel] : channels_) channel->CheckWhetherGone();
}

void ChannelTable::OnBroken(const Failure& failure) {
  if (broken_) return;
  FI_WARN(&provider, FI_LOG_EP_CTRL, "the endpoint has failed: %s\n", failure.message.c_str());
  broken_ = failure;
  for (const auto& [id, channel] : channels_) channel->MarkGone(failure.code, failure.message);
  listener_.OnBroken(failure);
}

}  // namespace xrcm::ofi
