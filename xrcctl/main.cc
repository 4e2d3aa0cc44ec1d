// xrcctl: reads the command line and runs one verb.
//
// Options go through getopt_long. CLI11 splits a word such as "[a,b]" and takes one such as "qp"
// for a subcommand, and either can be the name of the domain to destroy.
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <getopt.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <iostream>
#include <set>

#include "base/escape.h"
#include "base/try.h"
#include "proto/constants.h"
#include "xrcctl/commands.h"
#include "xrcctl/words.h"

namespace xrcm::ctl {
namespace {

// Options that only some verbs take have no letter.
enum { kWait = 256, kDir, kOut, kDays, kOwner, kCount, kInterval };

constexpr option kOptions[] = {{"json", no_argument, nullptr, 'j'},
                               {"socket", required_argument, nullptr, 's'},
                               {"timeout", required_argument, nullptr, 't'},
                               {"help", no_argument, nullptr, 'h'},
                               {"version", no_argument, nullptr, 'V'},
                               {"wait", no_argument, nullptr, kWait},
                               {"dir", required_argument, nullptr, kDir},
                               {"out", required_argument, nullptr, kOut},
                               {"days", required_argument, nullptr, kDays},
                               {"owner", required_argument, nullptr, kOwner},
                               {"count", required_argument, nullptr, kCount},
                               {"interval", required_argument, nullptr, kInterval},
                               {}};

struct CommandLine {
  Invocation invocation;
  std::vector<std::string> words;
  std::set<std::string> verb_options;
  bool help = false;
  bool version = false;
};

Status TakeOption(int code, const std::string& value, CommandLine& line) {
  Invocation& invocation = line.invocation;
  switch (code) {
    case 'j':
      invocation.json = true;
      break;
    case 's':
      invocation.socket = value;
      break;
    case 'h':
      line.help = true;
      break;
    case 'V':
      line.version = true;
      break;
    case kWait:
      invocation.wait = true;
      break;
    case kDir:
      invocation.directory = value;
      break;
    case kOut:
      invocation.out = value;
      break;
    case kOwner:
      invocation.owner = value;
      break;
    case 't':
      // The most whose milliseconds fit the protocol's 32 bits.
      if (absl::SimpleAtod(value, &invocation.timeout) && invocation.timeout > 0 &&
          invocation.timeout <= 4e6)
        break;
      return Error{kUsage,
                   "--timeout takes seconds, above 0 and up to 4000000, not " + Quote(value)};
    case kDays:
      if (absl::SimpleAtoi(value, &invocation.days) && invocation.days > 0 &&
          invocation.days <= 36500)
        break;
      return Error{kUsage, "--days takes a number from 1 to 36500, not " + Quote(value)};
    case kCount:
      if (absl::SimpleAtoi(value, &invocation.count) && invocation.count > 0) break;
      return Error{kUsage, "--count takes a number from 1 to 2147483647, not " + Quote(value)};
    case kInterval:
      if (absl::SimpleAtod(value, &invocation.interval) && invocation.interval >= 0.1 &&
          invocation.interval <= 86400)
        break;
      return Error{kUsage, "--interval takes seconds from 0.1 to 86400, not " + Quote(value)};
    default:
      break;
  }
  return {};
}

Result<CommandLine> ReadCommandLine(int argc, char** argv) {
  CommandLine line;
  const char* socket = std::getenv("XRCM_SOCKET");
  line.invocation.socket = socket != nullptr && *socket != '\0' ? socket : protocol::kDefaultSocket;
  // A leading '-' makes getopt return other words in order. ':' turns off its own error messages,
  // which would not be escaped.
  for (int code, at = optind;
       (code = getopt_long(argc, argv, "-:js:t:hV", kOptions, nullptr)) != -1; at = optind) {
    if (code == '?') {
      return Error{kUsage, "there is no option " + Quote(argv[at]) +
                               "; a name that starts with - goes after --"};
    }
    if (code == 1) {
      line.words.emplace_back(optarg);
      continue;
    }
    if (code == ':' || (optarg != nullptr && *optarg == '\0')) {
      return Error{kUsage, Quote(argv[at]) + " needs a value"};
    }
    if (code >= kWait)
      line.verb_options.insert(std::ranges::find(kOptions, code, &option::val)->name);
    XRCM_RETURN_IF_ERROR(TakeOption(code, optarg != nullptr ? optarg : "", line));
  }
  line.words.insert(line.words.end(), argv + optind, argv + argc);
  return line;
}

Status RunCommand(const Command& command, CommandLine& line) {
  const std::vector<std::string> allowed = Split(command.options);
  for (const std::string& name : line.verb_options) {
    if (std::ranges::count(allowed, name) == 0)
      return Error{kUsage, "this verb does not take --" + name};
  }
  if (std::ranges::count(allowed, "dir") != 0 && line.invocation.directory.empty()) {
    return Error{kUsage, "--dir must name the authority's directory"};
  }
  const bool takes_words = !command.filters.empty() || command.synopsis.ends_with("...");
  if (!takes_words && !line.words.empty()) {
    return Error{kUsage, "this verb takes no more words, but got " + Quote(line.words[0])};
  }
  line.invocation.words = line.words;
  line.invocation.filters = command.filters;
  line.invocation.operand = command.operand;
  return command.run(line.invocation);
}

std::string TakeWord(std::vector<std::string>& words) {
  if (words.empty()) return "";
  std::string word = std::move(words.front());
  words.erase(words.begin());
  return word;
}

// Sets `topic` to the object as soon as it is known, for the hint after a mistake.
Status Run(int argc, char** argv, std::string& topic) {
  XRCM_ASSIGN_OR_RETURN(CommandLine line, ReadCommandLine(argc, argv));
  if (line.version) {
    std::cout << "xrcctl " << protocol::kRelease << '\n';
    return {};
  }
  std::string object = TakeWord(line.words);
  if (object == "help") {
    line.help = true;
    object = TakeWord(line.words);
  }
  if (object.empty() && line.help) {
    PrintOverview();
    return {};
  }

  std::vector<std::string> objects, verbs;
  for (const Command& command : Commands()) {
    if (objects.empty() || objects.back() != command.object) objects.emplace_back(command.object);
    if (command.object == object) verbs.emplace_back(command.verb);
  }
  if (verbs.empty()) {
    return Error{kUsage, (object.empty() ? "name an object" : Quote(object) + " is not an object") +
                             "; there are: " + absl::StrJoin(objects, ", ")};
  }
  topic = object + " ";

  // A command such as `top` has no verb, so its filters follow at once.
  const bool has_verbs = !verbs.front().empty();
  const bool asks_for_help = !line.words.empty() && line.words.front() == "help";
  const std::string verb = has_verbs || asks_for_help ? TakeWord(line.words) : "";
  if (verb == "help" || (verb.empty() && line.help)) {
    PrintHelp(object, "");
    return {};
  }
  for (const Command& command : Commands()) {
    if (command.object != object || command.verb != (verb.empty() && has_verbs ? "show" : verb))
      continue;
    if (!line.help) return RunCommand(command, line);
    PrintHelp(object, verb);
    return {};
  }
  return Error{kUsage, (verb.empty() ? "name a verb" : Quote(verb) + " is not a verb") + "; " +
                           object + " has: " + absl::StrJoin(verbs, ", ")};
}

}  // namespace
}  // namespace xrcm::ctl

int main(int argc, char** argv) {
  std::string topic;
  xrcm::Status status = xrcm::ctl::Run(argc, argv, topic);
  if (!std::cout.flush() && status.ok()) status = xrcm::Error{EIO, "cannot write the output"};
  if (status.ok()) return 0;
  std::cerr << "xrcctl: " << xrcm::Printable(status.error().message) << '\n';
  if (status.code() != xrcm::ctl::kUsage) return 1;
  std::cerr << "Try `xrcctl " << topic << "help`.\n";
  return 2;
}
