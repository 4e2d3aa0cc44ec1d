// An endpoint with a window, which test_rma.py drives through standard input. Between commands it
// makes no call, like a rank that computes. It takes the window's size, and prints its name, the
// window's address and its key. A TARGET is those three words. Each command answers with a line.
//
//   write TARGET SIZE SEED    Writes a pattern. Gives "ok", or the error.
//   read TARGET SIZE SEED     Reads, and compares with that pattern.
//   add TARGET COUNT          Fetches and adds 1, all at once. Gives the values fetched.
//   burst TARGET TARGET COUNT Adds to the first, with a wrong write to the second in the middle.
//                             Gives the values fetched, and then the write's error.
//   flood TARGET COUNT SIZE   Writes SIZE bytes so many times, all at once. Gives how many failed.
//   remap                     Replaces the pages of its own window, which breaks FI_MR_ALLOCATED.
//   register                  Registers its own window once more, and gives that key.
//   close                     Closes the region of its own window.
//   counter                   Gives the first 8 bytes of its own window.

#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>
#include <sys/mman.h>

#include <atomic>
#include <iostream>
#include <span>
#include <sstream>
#include <utility>
#include <vector>

#include "tests/mpi/party.h"

namespace ofi_test {
namespace {

struct Target {
  fi_addr_t peer = 0;
  uint64_t address = 0;
  uint64_t key = 0;
};

// Anywhere, if `at` is null.
std::span<uint64_t> Map(void* at, size_t size) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | (at != nullptr ? MAP_FIXED : 0);
  void* const start = mmap(at, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start == MAP_FAILED) throw std::runtime_error("cannot map the window");
  return {static_cast<uint64_t*>(start), size / sizeof(uint64_t)};
}

class RmaPeer {
 public:
  explicit RmaPeer(size_t size)
      : party_({.caps = FI_RMA | FI_ATOMIC,
                .adjust_hints =
                    [](fi_info& hints) {
                      hints.domain_attr->mr_mode =
                          FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
                    }}),
        window_(Map(nullptr, size)) {
    region_ = RegisterWindow();
    for (const unsigned char byte : party_.Name()) std::cout << int{byte} << ",";
    std::cout << " " << reinterpret_cast<uintptr_t>(window_.data()) << " " << fi_mr_key(region_)
              << std::endl;
  }
  RmaPeer(const RmaPeer&) = delete;
  RmaPeer& operator=(const RmaPeer&) = delete;
  ~RmaPeer() {
    if (region_ != nullptr) fi_close(&region_->fid);
    for (fid_mr* const other : other_regions_) fi_close(&other->fid);
  }

  std::string Run(const std::string& verb) {
    if (verb == "counter") return std::to_string(std::atomic_ref(window_[0]).load());
    if (verb == "close") return fi_close(&std::exchange(region_, nullptr)->fid) == 0 ? "ok" : "";
    if (verb == "register")
      return std::to_string(fi_mr_key(other_regions_.emplace_back(RegisterWindow())));
    if (verb == "remap") return Map(window_.data(), window_.size_bytes()).empty() ? "" : "ok";
    const Target target = ReadTarget();
    if (verb == "add") return FetchAndAdd(target, nullptr);
    if (verb == "flood") return Flood(target);
    if (verb == "burst") {
      const Target wrong = ReadTarget();
      return FetchAndAdd(target, &wrong);
    }
    size_t size = 0;
    uint64_t seed = 0;
    std::cin >> size >> seed;
    const std::string pattern = Pattern(size, seed);
    std::string bytes = verb == "write" ? pattern : std::string(size, '\0');
    Check(verb == "write" ? fi_write(party_.ep, bytes.data(), size, nullptr, target.peer,
                                     target.address, target.key, &bytes)
                          : fi_read(party_.ep, bytes.data(), size, nullptr, target.peer,
                                    target.address, target.key, &bytes),
          verb.c_str());
    const Outcome outcome = party_.Next();
    if (outcome.err != 0) return outcome.message;
    return bytes == pattern ? "ok" : "wrong bytes";
  }

 private:
  fid_mr* RegisterWindow() const {
    fid_mr* region = nullptr;
    Check(fi_mr_reg(party_.domain, window_.data(), window_.size_bytes(),
                    FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0, &region, nullptr),
          "fi_mr_reg");
    return region;
  }

  Target ReadTarget() const {
    Target target;
    std::string numbers, name;
    std::cin >> numbers >> target.address >> target.key;
    std::istringstream list(numbers);
    for (std::string byte; std::getline(list, byte, ',');)
      name += static_cast<char>(std::stoi(byte));
    target.peer = party_.Insert(name);
    return target;
  }

  std::string Flood(const Target& target) {
    size_t count = 0, size = 0, failed = 0;
    std::cin >> count >> size;
    for (size_t i = 0; i < count; ++i) {
      Check(fi_write(party_.ep, window_.data(), size, nullptr, target.peer, target.address,
                     target.key, this),
            "fi_write");
    }
    for (size_t i = 0; i < count; ++i) failed += party_.Next().err != 0 ? 1 : 0;
    return std::to_string(failed);
  }

  std::string FetchAndAdd(const Target& target, const Target* wrong) const {
    static constexpr uint64_t kOne = 1;
    size_t count = 0;
    std::cin >> count;
    std::vector<uint64_t> fetched(count);
    for (size_t i = 0; i < count; ++i) {
      // Early, while the atomics before and behind it go straight to the QP.
      if (wrong != nullptr && i == 5) {
        Check(fi_write(party_.ep, &kOne, sizeof(kOne), nullptr, wrong->peer, wrong->address,
                       wrong->key, &fetched),
              "fi_write");
      }
      Check(fi_fetch_atomic(party_.ep, &kOne, 1, nullptr, &fetched[i], nullptr, target.peer,
                            target.address, target.key, FI_UINT64, FI_SUM, &fetched[i]),
            "fi_fetch_atomic");
    }
    std::string answer;
    for (size_t left = count + (wrong != nullptr ? 1 : 0); left != 0; --left) {
      const Outcome outcome = party_.Next();
      if (outcome.err != 0) answer += ";" + outcome.message;
    }
    std::ostringstream values;
    for (const uint64_t value : fetched) values << value << " ";
    return values.str() + answer;
  }

  Party party_;
  std::span<uint64_t> window_;
  fid_mr* region_ = nullptr;
  std::vector<fid_mr*> other_regions_;
};

}  // namespace
}  // namespace ofi_test

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: rma_peer WINDOW_SIZE");
  ofi_test::RmaPeer peer(std::stoull(argv[1]));
  for (std::string verb; std::cin >> verb;) std::cout << peer.Run(verb) << std::endl;
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
