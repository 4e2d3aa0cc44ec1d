// Reads the words that follow a verb. Every error has the code kUsage.
#ifndef XRCCTL_WORDS_H_
#define XRCCTL_WORDS_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "xrcctl/invocation.h"
#include "xrcm/result.h"

namespace xrcm::ctl {

// The words of a list that is separated by spaces.
std::vector<std::string> Split(std::string_view list);

// "[OPERAND] [KEY VALUE]..." as a map. The number of words tells whether there is an operand, so
// one that is spelt like a key is not mistaken for it.
Result<std::map<std::string, std::string>> ParsePairs(const Invocation& invocation);

// Decimal, or hexadecimal after "0x". `what` names the number in an error.
Result<uint32_t> ParseNumber(const std::string& text, const std::string& what);

// Slurm's number for a job, which is never 0.
Result<uint32_t> ParseJob(const std::string& text);

// A uid, or a user's name.
Result<uint32_t> ParseUser(const std::string& text);

// A hostlist of at least one node, without its repeats.
Result<std::vector<std::string>> ParseNodes(const std::string& hostlist);

}  // namespace xrcm::ctl

#endif  // XRCCTL_WORDS_H_
