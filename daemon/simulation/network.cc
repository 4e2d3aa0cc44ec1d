#include "daemon/simulation/network.h"

namespace xrcm::daemon::simulation {

void Network::Dial(Host& from, const effect::Dial& dial) {
  Host& to = *hosts_.at(dial.node);
  Stream& stream = streams_.emplace_back(
      Stream{{&from, from.life(), dial.stream, agenda_.NewLane(&from.partitioned, &to.partitioned)},
             {&to, 0, {}, agenda_.NewLane(&from.partitioned, &to.partitioned)}});
  by_id_[{&from, dial.stream}] = &stream;
  agenda_.Post(stream.acceptor.inbox, [this, &stream] { Accept(stream); });
}

void Network::Accept(Stream& stream) {
  End& end = stream.acceptor;
  if (end.host->down) return BreakStream(stream);
  end.life = end.host->life();
  end.id = StreamId{2 * ++accepted_};
  by_id_[{end.host, end.id}] = &stream;
}

void Network::ReportToEnd(const End& end, const std::function<void(Node&)>& event) {
  if (end.life == end.host->life()) end.host->ReportEvent(event);
}

void Network::DeliverMessage(const End& to, const auto& message) {
  ReportToEnd(to, [&](Node& core) {
    to.host->Trace("receives on stream", Raw(to.id), &message);
    core.OnPeerMessage(to.id, message);
  });
}

void Network::Send(Host& from, effect::SendRequest send) {
  Stream& stream = *by_id_.at({&from, send.stream});
  if (stream.broken) return;
  agenda_.Post(stream.acceptor.inbox, [&to = stream.acceptor, message = std::move(send.message)] {
    DeliverMessage(to, message);
  });
}

void Network::Send(Host& from, effect::SendReply send) {
  Stream& stream = *by_id_.at({&from, send.stream});
  if (stream.broken) return;
  agenda_.Post(stream.dialler.inbox, [&to = stream.dialler, message = std::move(send.message)] {
    DeliverMessage(to, message);
  });
}

void Network::Close(Host& from, StreamId id) { BreakStream(*by_id_.at({&from, id})); }

void Network::HostDied(Host& host) {
  for (Stream& stream : streams_) {
    for (const End* end : {&stream.dialler, &stream.acceptor}) {
      if (end->host == &host && end->life == host.life()) BreakStream(stream);
    }
  }
}

void Network::BreakAStream() {
  if (!streams_.empty()) BreakStream(agenda_.OneOf(streams_));
}

void Network::BreakStream(Stream& stream) {
  if (std::exchange(stream.broken, true)) return;
  for (End* end : {&stream.dialler, &stream.acceptor}) {
    agenda_.LoseTail(*end->inbox);
    // What is left of an old stream may arrive long after a new one has begun.
    end->inbox->slow = agenda_.Percent(30);
    agenda_.Post(end->inbox, [end] {
      ReportToEnd(*end, [&](Node& core) { core.OnPeerStreamEnded(end->id, "reset"); });
    });
  }
}

}  // namespace xrcm::daemon::simulation
