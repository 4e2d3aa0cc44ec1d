#include "sim/softhca/control.h"

#include <cerrno>
#include <stdexcept>
#include <system_error>

#include "sim/softhca/common/wire.h"

namespace softhca {
namespace {

Reply Command(int socket, Op op, const std::string& node, int rail = kAllRails, int64_t value = 0) {
  Request request = {.op = op, .rail = rail, .value = value};
  request.SetName(node);
  const Reply reply = node == request.name ? Exchange(socket, request) : Reply{.error = ENODEV};
  switch (reply.error) {
    case 0:
      return reply;
    case ENODEV:
      throw std::runtime_error("the fabric has no node '" + node + "'");
    case ERANGE:
      throw std::runtime_error("the fabric has no rail " + std::to_string(rail));
    case EIO:
      throw std::runtime_error("the softhca broker has stopped");
    default:
      throw std::system_error(reply.error, std::generic_category(), "the softhca broker refused");
  }
}

}  // namespace

Control::Control(const std::string& socket_path) : socket_(Connect(socket_path).Release()) {
  if (socket_ < 0) {
    throw std::system_error(errno, std::generic_category(), "no softhca broker at " + socket_path);
  }
}

Control::~Control() { close(socket_); }

NodeCounts Control::Counts(const std::string& node) {
  return Command(socket_, Op::kCounts, node).counts;
}

std::vector<pid_t> Control::Processes(const std::string& node) {
  std::vector<pid_t> pids;
  pid_t pid = 0;
  while ((pid = Command(socket_, Op::kNextProcess, node, kAllRails, pid).number) != 0) {
    pids.push_back(pid);
  }
  return pids;
}

void Control::SetPort(const std::string& node, int rail, bool up) {
  Command(socket_, Op::kSetPort, node, rail, up);
}

void Control::ChangeAddress(const std::string& node, int rail) {
  Command(socket_, Op::kChangeAddress, node, rail);
}

void Control::SetCut(const std::string& node, int rail, bool cut) {
  Command(socket_, Op::kSetCut, node, rail, cut);
}

void Control::CorruptNext(const std::string& node) { Command(socket_, Op::kCorrupt, node); }

void Control::LoseNextAck(const std::string& node) { Command(socket_, Op::kLoseAck, node); }

void Control::LoseNextTail(const std::string& node) { Command(socket_, Op::kLoseTail, node); }

void Control::RefuseModify(const std::string& node, int rail, bool refuse) {
  Command(socket_, Op::kRefuseModify, node, rail, refuse);
}

void Control::SetPresent(const std::string& node, int rail, bool present) {
  Command(socket_, Op::kSetPresent, node, rail, present);
}

void Control::SetDestroyTime(const std::string& node, int rail, std::chrono::microseconds time) {
  Command(socket_, Op::kSetDestroyTime, node, rail, time.count());
}

void Control::Reboot(const std::string& node) { Command(socket_, Op::kReboot, node); }

}  // namespace softhca
