#include "provider/channel/channel_table.h"

#include <algorithm>
#include <cstring>

#include "provider/common/log.h"
#include "provider/rail/rail_names.h"

namespace xrcm::ofi {
namespace {

// In an all-to-all, every rank of the job can have a backlog.
constexpr int kChannelsPerProgress = 64;

// A packet that an adapter has acknowledged reaches its CQ within microseconds, or never.
constexpr std::chrono::seconds kLongestGap(10);

Header HeaderOf(Bytes packet) {
  Header header;
  std::memcpy(&header, packet.data(), sizeof(header));
  return header;
}

Introduction IntroductionOf(const std::vector<Rail*>& rails) {
  const Address& address = rails.front()->address();
  const uint64_t tag = uint64_t{HashOf(NamesOf(rails))} << 32 | rails.size();
  return {{.source = address.id, .tag = tag, .kind = kIntroductionKind}, address};
}

}  // namespace

ChannelTable::ChannelTable(const ChannelOptions& options, Listener& listener)
    : context_{options, IntroductionOf(options.rails)},
      listener_(listener),
      services_(context_.options.rails) {}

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
  listener_.OnChannelCreated(channel);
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
  if (!busy && !gaps_.empty()) [[unlikely]]
    WatchGaps();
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

// The rails are empty, so no packet of these peers is left to come.
void ChannelTable::ForgetGonePeers() {
  const auto remembered = std::min(gone_.size(), context_.options.remembered_gone_peers);
  const auto old_end = gone_.end() - static_cast<ptrdiff_t>(remembered);
  const auto forget = [this](Channel* channel) {
    if (!channel->is_finished() || channel->IsReferenced()) return false;
    channel->StopTicks();
    services_.Remove(*channel);
    gaps_.remove_if([=](const Gap& gap) { return gap.channel == channel; });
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
    if (context_.options.rails.size() > 1) return HoldPacket(channel, packet);
  }
  arrivals.AdvanceTo(header.sequence);
  listener_.OnPacket(channel, header, packet.subspan(sizeof(header)));
  if (arrivals.has_gap()) [[unlikely]]
    ReleaseHeldPackets(channel);
}

void ChannelTable::OnIntroduction(Bytes packet) {
  const Address sender = packet.size() == sizeof(Introduction)
                             ? Address::At(packet.data() + offsetof(Introduction, address))
                             : Address{};
  if (!sender.valid() || sender.id != HeaderOf(packet).source) {
    FI_WARN_SPARSE(&provider, FI_LOG_EP_DATA, "dropped a malformed introduction\n");
    return;
  }
  const Header header = HeaderOf(packet);
  Channel& channel = ChannelTo(sender);
  PeerWatch& watch = channel.watch();
  watch.NotePeerRails(static_cast<uint8_t>(header.tag), static_cast<uint32_t>(header.tag >> 32));
  if (watch.either_has_several_rails()) {
    ReviveIfGone(channel);
    watch.AskAgainIfStarting();
  }
  channel.AvoidRails(static_cast<RailSet>(header.flags));
  channel.WatchPeer();
  if (context_.options.rails.size() == 1) return;
  if (const auto given_up = static_cast<uint32_t>(header.data)) {
    channel.arrivals().Skip(header.sequence, header.sequence + given_up - 1);
  }
  channel.arrivals().Expect(static_cast<uint32_t>(header.data >> 32));
  ReleaseHeldPackets(channel);
  if (channel.arrivals().has_gap()) NoteGap(channel);
}

void ChannelTable::ReviveIfGone(Channel& channel) {
  if (broken_ || !channel.ReviveIfGone()) return;
  channel.listed_as_gone = false;
  std::erase(gone_, &channel);
  channel.WatchPeer();
}

void ChannelTable::HoldPacket(Channel& channel, Bytes packet) {
  channel.arrivals().Hold(HeaderOf(packet).sequence, packet);
  NoteGap(channel);
}

void ChannelTable::NoteGap(Channel& channel) {
  if (std::ranges::find(gaps_, &channel, &Gap::channel) != gaps_.end()) return;
  gaps_.push_front({&channel, channel.arrivals().last_passed_on(), context_.options.clock()});
}

// Only an adapter that fails between acknowledging a packet and storing it leaves a gap for good.
// Going on without that packet would match later messages with the wrong receives.
void ChannelTable::WatchGaps() {
  gaps_.remove_if([this](const Gap& gap) { return broken_ || !gap.channel->arrivals().has_gap(); });
  const TimePoint now = context_.options.clock();
  for (Gap& gap : gaps_) {
    const uint32_t last = gap.channel->arrivals().last_passed_on();
    if (last != gap.last_passed_on) gap = {gap.channel, last, now};
    // Twice, since the process may have been stopped between the poll and this.
    if (now - gap.since > kLongestGap && std::exchange(gap.overdue, true)) {
      return OnBroken({FI_EIO, "a packet from " + gap.channel->address().ToString() +
                                   " was acknowledged and then lost; see the kernel's log for an "
                                   "adapter that failed"});
    }
  }
}

void ChannelTable::ReleaseHeldPackets(Channel& channel) {
  channel.arrivals().Release([&](Bytes packet) {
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
  if (Channel* const channel = FindChannel(peer_id)) channel->OnPeerLeftRail();
}

void ChannelTable::OnEventsMissed() {
  for (const auto& [id, channel] : channels_) channel->CheckWhetherGone();
}

void ChannelTable::OnRailReopened() {
  for (const auto& [id, channel] : channels_) {
    channel->watch().ForgetAnswers();
    if (channel->watch().had_closed_rail()) ReviveIfGone(*channel);
  }
}

void ChannelTable::OnBroken(const Failure& failure) {
  if (broken_) return;
  FI_WARN(&provider, FI_LOG_EP_CTRL, "the endpoint has failed: %s\n", failure.message.c_str());
  broken_ = failure;
  for (const auto& [id, channel] : channels_) channel->MarkGone(failure.code, failure.message);
  listener_.OnBroken(failure);
}

}  // namespace xrcm::ofi
