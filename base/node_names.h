// Finds a node by any of the usual spellings of its name. A cluster's configuration, its launcher,
// its host names and its certificates often disagree about case, and about the DNS domain. A plain
// value; any thread.
#ifndef BASE_NODE_NAMES_H_
#define BASE_NODE_NAMES_H_

#include <string>
#include <string_view>
#include <vector>

namespace xrcm {

class NodeNames {
 public:
  NodeNames() = default;
  // No two of the names may differ only in case.
  explicit NodeNames(std::vector<std::string> names);

  // The name that `spelling` stands for, or null. Case never counts. In this order, that is the
  // same name; the only one that adds a domain to it ("n1.example.org" for "n1"); or the longest
  // to which it adds a domain ("n1" for "n1.example.org").
  const std::string* Find(std::string_view spelling) const;

  // What Find gives, or else the spelling itself.
  std::string Respell(std::string_view spelling) const;

 private:
  std::vector<std::string> sorted_;
};

bool EqualIgnoringCase(std::string_view a, std::string_view b);

}  // namespace xrcm

#endif  // BASE_NODE_NAMES_H_
