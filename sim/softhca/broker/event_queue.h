// The writing end of an async_fd, a completion channel or one of librdmacm's event channels. It
// belongs to the broker's one thread, and keeps what the socket has no room for.

#ifndef SIM_SOFTHCA_BROKER_EVENT_QUEUE_H_
#define SIM_SOFTHCA_BROKER_EVENT_QUEUE_H_

#include <sys/epoll.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstdint>
#include <deque>
#include <unordered_set>
#include <vector>

#include "sim/softhca/common/wire.h"

namespace softhca {

// What the broker's loop knows of a queue.
class Backlog {
 public:
  virtual ~Backlog() = default;
  virtual void Flush() = 0;
};

// `Item::handle` names the object that an event is about.
template <typename Item>
class EventQueue final : public Backlog {
 public:
  // While there is a backlog, `epoll` reports this Backlog when Flush can go on.
  explicit EventQueue(int epoll) : epoll_(epoll) {}
  EventQueue(const EventQueue&) = delete;
  EventQueue& operator=(const EventQueue&) = delete;

  // Gives the reading end; it is empty if descriptors have run out.
  Fd Open() {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) return {};
    socket_ = Fd(ends[0]);
    return Fd(ends[1]);
  }

  void Push(const Item& event) {
    backlog_.push_back(event);
    mentioned_.insert(event.handle);
    if (!watched_) Flush();
  }

  void Flush() override {
    // Any other failure means that the reader is gone, and then events are dropped, as in Linux.
    while (!backlog_.empty() &&
           (send(socket_.get(), &backlog_.front(), sizeof(Item), MSG_DONTWAIT | MSG_NOSIGNAL) > 0 ||
            errno != EAGAIN)) {
      backlog_.pop_front();
    }
    if (watched_ == !backlog_.empty()) return;
    watched_ = !watched_;
    epoll_event event = {.events = EPOLLOUT, .data = {.ptr = static_cast<Backlog*>(this)}};
    epoll_ctl(epoll_, watched_ ? EPOLL_CTL_ADD : EPOLL_CTL_DEL, socket_.get(), &event);
  }

  // Takes back the unread events of an object, as Linux does when it is destroyed, and gives them.
  // `reader` is the reading end.
  std::vector<Item> Withdraw(uint32_t handle, const Fd& reader) {
    if (mentioned_.erase(handle) == 0) return {};
    std::vector<Item> unread, withdrawn;
    for (Item event; recv(reader.get(), &event, sizeof(event), MSG_DONTWAIT) == sizeof(event);) {
      unread.push_back(event);
    }
    unread.insert(unread.end(), backlog_.begin(), backlog_.end());
    backlog_.clear();
    for (const Item& event : unread) {
      event.handle == handle ? withdrawn.push_back(event) : backlog_.push_back(event);
    }
    Flush();
    return withdrawn;
  }

 private:
  int epoll_;
  Fd socket_;
  std::deque<Item> backlog_;
  std::unordered_set<uint32_t> mentioned_;
  bool watched_ = false;
};

}  // namespace softhca

#endif  // SIM_SOFTHCA_BROKER_EVENT_QUEUE_H_
