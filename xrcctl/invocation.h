// One run of xrcctl as its command line describes it, and the verbs that carry it out.
#ifndef XRCCTL_INVOCATION_H_
#define XRCCTL_INVOCATION_H_

#include <string>
#include <string_view>
#include <vector>

#include "xrcm/result.h"

namespace xrcm::ctl {

struct Invocation {
  bool json = false;
  std::string socket;
  double timeout = 0;              // Seconds; 0 leaves it to the verb.
  std::vector<std::string> words;  // What follows the verb.
  std::string_view filters;        // Those that the verb takes, separated by spaces.
  std::string_view operand;        // The filter whose value may come first, without its key.

  bool wait = false;
  std::string directory;
  std::string out;
  std::string owner;
  int days = 0;
  int count = 0;        // 0 for no end.
  double interval = 2;  // Seconds.
};

// The code of an Error in the command line itself, which exits with 2. No errno has this value.
inline constexpr int kUsage = 10000;

// Each prints its result to standard output, and leaves its error for the caller to print.
Status NodeShow(const Invocation& invocation);
Status NodeCheck(const Invocation& invocation);
Status NodeDrain(const Invocation& invocation);
Status NodeResume(const Invocation& invocation);
Status DeviceShow(const Invocation& invocation);
Status DomainShow(const Invocation& invocation);
Status DomainWhy(const Invocation& invocation);
Status DomainDestroy(const Invocation& invocation);
Status ClientShow(const Invocation& invocation);
Status QueueShow(const Invocation& invocation);
Status QpShow(const Invocation& invocation);
Status ConnectionShow(const Invocation& invocation);
Status PeerShow(const Invocation& invocation);
Status PeerPing(const Invocation& invocation);
Status PeerEvict(const Invocation& invocation);
Status Top(const Invocation& invocation);
Status CertInit(const Invocation& invocation);
Status CertIssue(const Invocation& invocation);

}  // namespace xrcm::ctl

#endif  // XRCCTL_INVOCATION_H_
