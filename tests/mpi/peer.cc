// A libfabric endpoint that a test drives by lines. It prints its address, then answers each
// command with one line. Between commands it is blocked in read(2) and makes no progress.
//
//   add ADDRESS                  the new peer's index
//   send PEERS SIZE COUNT        posts numbered messages, to each of PEERS (0,1,2) in turn
//   inject PEERS SIZE COUNT      the same with fi_tinject
//   share PEERS SIZE             sends each peer its own part of one buffer, which is the same in
//                                every such command. A part is overwritten when its send has ended
//   recv PEERS SIZE COUNT        posts receives that expect the next numbers
//   wait PEERS                   once all that was posted for them has ended: the counts, as JSON
//   extra                        "yes" if a message has arrived that no receive has taken
//   error                        the sentence of the latest failure
//   close                        closes the endpoint

#include <iostream>
#include <map>
#include <sstream>
#include <utility>
#include <vector>

#include "tests/mpi/party.h"

namespace ofi_test {
namespace {

struct Tally {
  uint64_t next_send = 0;
  uint64_t next_receive = 0;
  int pending = 0;
  int done = 0;
  int failed = 0;
  int wrong = 0;
};

struct Transfer {
  fi_addr_t peer;
  uint64_t number;
  std::string bytes;
  char* shared_part = nullptr;
};

class Script {
 public:
  std::string Address() const {
    std::string text;
    for (const unsigned char byte : party_.Name()) text += std::to_string(byte) + ",";
    return text;
  }

  std::string Run(const std::string& line) {
    std::string command, list;
    size_t size = 0, count = 0;
    std::istringstream(line) >> command >> list >> size >> count;
    std::vector<fi_addr_t> numbers;
    std::istringstream items(list);
    for (std::string item; std::getline(items, item, ',');) numbers.push_back(std::stoul(item));

    if (command == "add") {
      peers_.emplace_back();
      return std::to_string(party_.Insert(std::string(numbers.begin(), numbers.end())));
    }
    if (command == "wait") return Wait(numbers);
    if (command == "extra") return Peek() ? "yes" : "no";
    if (command == "error") return last_error_;
    if (command == "share") Share(numbers, size);
    if (command == "close") party_.CloseEndpoint();
    for (size_t i = 0; i < count; ++i) {
      for (const fi_addr_t peer : numbers) Post(command, peer, size);
    }
    return "ok";
  }

 private:
  void Post(const std::string& command, fi_addr_t peer, size_t size) {
    Tally& tally = peers_.at(peer);
    const bool receive = command == "recv";
    const uint64_t number = receive ? tally.next_receive++ : tally.next_send++;
    auto transfer = std::make_unique<Transfer>(
        Transfer{peer, number, receive ? std::string(size, '\0') : Pattern(size, number)});
    char* const data = transfer->bytes.data();
    ssize_t result = 0;
    Await(
        [&] {
          if (receive) {
            result = fi_trecv(party_.ep, data, size, nullptr, peer, 0, ~0ULL, transfer.get());
          } else if (command == "inject") {
            result = fi_tinject(party_.ep, data, size, peer, number);
          } else {
            result = fi_tsend(party_.ep, data, size, nullptr, peer, number, transfer.get());
          }
          if (result == -FI_EAGAIN) party_.Progress();
          return result != -FI_EAGAIN;
        },
        "room to post");
    if (result != 0) {
      ++tally.failed;
    } else if (command != "inject") {
      ++tally.pending;
      transfers_[transfer.get()].swap(transfer);
    }
  }

  void Share(const std::vector<fi_addr_t>& peers, size_t size) {
    shared_.resize(size * peers.size());
    char* part = shared_.data();
    for (const fi_addr_t peer : peers) {
      const uint64_t number = peers_.at(peer).next_send++;
      auto transfer =
          std::make_unique<Transfer>(Transfer{peer, number, Pattern(size, number), part});
      transfer->bytes.copy(part, size);
      Check(fi_tsend(party_.ep, part, size, nullptr, peer, number, transfer.get()), "fi_tsend");
      ++peers_[peer].pending;
      transfers_[transfer.get()].swap(transfer);
      part += size;
    }
  }

  void Record(const Outcome& outcome) {
    if (outcome.err != 0) last_error_ = outcome.message;
    if (outcome.op_context == &party_) return;  // An inject has only the endpoint's context.
    const auto ended = transfers_.extract(outcome.op_context);
    const Transfer& transfer = *ended.mapped();
    Tally& tally = peers_[transfer.peer];
    --tally.pending;
    if (char* part = transfer.shared_part) std::fill_n(part, transfer.bytes.size(), 'X');
    if (outcome.err != 0) {
      ++tally.failed;
      return;
    }
    const bool right =
        (outcome.flags & FI_SEND) != 0 ||
        (outcome.tag == transfer.number && transfer.bytes == Pattern(outcome.len, transfer.number));
    ++(right ? tally.done : tally.wrong);
  }

  std::string Wait(const std::vector<fi_addr_t>& peers) {
    for (const fi_addr_t peer : peers) {
      while (peers_.at(peer).pending != 0) Record(party_.Next());
    }
    int done = 0, failed = 0, wrong = 0;
    for (const fi_addr_t peer : peers) {
      done += std::exchange(peers_[peer].done, 0);
      failed += std::exchange(peers_[peer].failed, 0);
      wrong += std::exchange(peers_[peer].wrong, 0);
    }
    std::ostringstream json;
    json << R"({"done": )" << done << R"(, "failed": )" << failed << R"(, "wrong": )" << wrong
         << "}";
    return json.str();
  }

  bool Peek() {
    fi_context context;
    const fi_msg_tagged any = {.addr = FI_ADDR_UNSPEC, .ignore = ~0ULL, .context = &context};
    party_.Progress();
    Check(fi_trecvmsg(party_.ep, &any, FI_PEEK), "fi_trecvmsg");
    for (;;) {
      const Outcome outcome = party_.Next();
      if (outcome.op_context == &context) return outcome.err == 0;
      Record(outcome);
    }
  }

  std::map<void*, std::unique_ptr<Transfer>> transfers_;  // They outlive the endpoint.
  std::string shared_;
  Party party_;
  std::vector<Tally> peers_;
  std::string last_error_;
};

}  // namespace
}  // namespace ofi_test

int main() try {
  ofi_test::Script script;
  std::cout << script.Address() << std::endl;
  for (std::string line; std::getline(std::cin, line);) std::cout << script.Run(line) << std::endl;
} catch (const std::exception& error) {
  std::cerr << error.what() << std::endl;
  return 1;
}
