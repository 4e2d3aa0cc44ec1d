// xrcctl's grammar as data, and the help that is made from it.
#ifndef XRCCTL_COMMANDS_H_
#define XRCCTL_COMMANDS_H_

#include <span>
#include <string_view>

#include "xrcctl/invocation.h"
#include "xrcm/result.h"

namespace xrcm::ctl {

struct Command {
  std::string_view object;
  std::string_view verb;  // Empty if the object is the whole command.
  Status (*run)(const Invocation&);
  std::string_view synopsis;  // What follows the verb; empty if nothing may.
  std::string_view summary;
  std::string_view details;
  std::string_view examples;  // A line each, without "xrcctl ".
  std::string_view filters;   // These two as in Invocation.
  std::string_view operand;
  std::string_view options;  // Beyond those of every verb, separated by spaces.
};

std::span<const Command> Commands();

void PrintOverview();
// Of one verb, or of all the object's if `verb` is empty.
void PrintHelp(std::string_view object, std::string_view verb);

}  // namespace xrcm::ctl

#endif  // XRCCTL_COMMANDS_H_
