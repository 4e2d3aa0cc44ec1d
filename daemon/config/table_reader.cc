#include "daemon/config/table_reader.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <toml++/toml.h>

#include <algorithm>
#include <cerrno>
#include <map>
#include <set>
#include <sstream>

#include "base/escape.h"

namespace xrcm::daemon {
namespace {

constexpr size_t kMaxMistakesShown = 20;

using Mistakes = std::multimap<uint32_t, std::string>;  // By line.

std::string Expected(const std::string& wanted, const toml::node& found) {
  std::ostringstream text;
  text << "expected " << wanted << ", found ";
  if (const auto* value = found.as_string()) {
    text << "the string " << Quote(value->get());
  } else {
    text << (found.is_integer() || found.is_array() ? "an " : "a ") << found.type()
         << (found.is_floating_point() ? " number" : "");
  }
  return text.str();
}

// toml++ reports an unquoted string as a misspelt number or boolean: "expected 'nan', saw 'n['".
std::string DescribeSyntaxError(std::string_view description) {
  for (const std::string kind : {"value", "floating-point", "boolean", "decimal integer"}) {
    if (description.starts_with("Error while parsing " + kind + ":")) {
      return Printable(description) + "; text goes in straight \"double quotes\"";
    }
  }
  return Printable(description);
}

}  // namespace

struct TableReader::State {
  const toml::table& table;
  std::string name;  // Dotted; empty for the top table.
  Mistakes& mistakes;
  std::set<std::string, std::less<>> known = {};

  std::string NameOf(std::string_view key) const {
    return name.empty() ? Escape(key) : name + "." + Escape(key);
  }

  const toml::node* Find(std::string_view key) {
    known.emplace(key);
    return table.get(key);
  }

  void Note(const toml::node& where, std::string_view key, const std::string& problem) const {
    mistakes.emplace(where.source().begin.line, NameOf(key) + ": " + problem);
  }

  void TakeString(const toml::node& node, std::string_view key, const Accept& accept) const {
    if (!node.is_string()) return Note(node, key, Expected("a string in quotes", node));
    const Status accepted = accept(node.as_string()->get());
    if (!accepted.ok()) Note(node, key, accepted.error().message);
  }
};

Status TableReader::Read(std::string_view text, const std::string& file, const Visit& visit) {
  Mistakes mistakes;
  try {
    const toml::table top = toml::parse(text);
    VisitTable({top, "", mistakes}, visit);
  } catch (const toml::parse_error& error) {
    mistakes.emplace(error.source().begin.line, DescribeSyntaxError(error.description()));
  }
  if (mistakes.empty()) return {};
  std::vector<std::string> lines;
  for (const auto& [line, mistake] : mistakes) {
    if (lines.size() == kMaxMistakesShown) {
      lines.push_back(
          absl::StrCat(Printable(file), ": and ", mistakes.size() - lines.size(), " more"));
      break;
    }
    // A mistake in a default value has no line to report.
    lines.push_back(
        absl::StrCat(Printable(file), line != 0 ? absl::StrCat(":", line) : "", ": ", mistake));
  }
  return Error{EINVAL, absl::StrJoin(lines, "\n")};
}

void TableReader::VisitTable(State state, const Visit& visit) {
  TableReader reader(state);
  visit(reader);
  for (const auto& [key, value] : state.table) {
    if (state.known.contains(key.str())) continue;
    const std::string known = absl::StrJoin(state.known, ", ");
    state.Note(value, key.str(),
               state.name.empty() ? "unknown key; settings go under one of the tables " + known
                                  : "unknown key; this table takes " + known);
  }
}

void TableReader::Table(std::string_view key, const Visit& visit) {
  const toml::node* node = state_.Find(key);
  const toml::table* table = node != nullptr ? node->as_table() : nullptr;
  if (node != nullptr && table == nullptr) {
    Complain(key, Expected("one table, [" + state_.NameOf(key) + "]", *node));
  }
  const toml::table empty;
  VisitTable({table != nullptr ? *table : empty, state_.NameOf(key), state_.mistakes}, visit);
}

void TableReader::Tables(std::string_view key, const Visit& visit) {
  const toml::node* node = state_.Find(key);
  if (node == nullptr) return;
  if (!node->is_array_of_tables()) {
    return Complain(key, Expected("[[" + state_.NameOf(key) + "]] with double brackets", *node));
  }
  for (const toml::node& element : *node->as_array()) {
    VisitTable({*element.as_table(), state_.NameOf(key), state_.mistakes}, visit);
  }
}

void TableReader::String(std::string_view key, const Accept& accept) {
  if (const toml::node* node = state_.Find(key)) state_.TakeString(*node, key, accept);
}

void TableReader::StringOrStrings(std::string_view key, const Accept& accept) {
  const toml::node* node = state_.Find(key);
  if (node == nullptr || !node->is_array()) return String(key, accept);
  for (const toml::node& element : *node->as_array()) state_.TakeString(element, key, accept);
}

void TableReader::Boolean(std::string_view key, bool& value) {
  const toml::node* node = state_.Find(key);
  if (node == nullptr) return;
  if (!node->is_boolean()) return Complain(key, Expected("true or false", *node));
  value = node->as_boolean()->get();
}

std::optional<int64_t> TableReader::Integer(std::string_view key, int64_t least, int64_t most) {
  const toml::node* node = state_.Find(key);
  if (node == nullptr) return std::nullopt;
  const std::string wanted = absl::StrCat("an integer from ", least, " to ", most);
  if (!node->is_integer()) {
    Complain(key, Expected(wanted, *node));
    return std::nullopt;
  }
  const int64_t value = node->as_integer()->get();
  if (value >= least && value <= most) return value;
  Complain(key, absl::StrCat("expected ", wanted, ", found ", value));
  return std::nullopt;
}

std::vector<std::string> TableReader::Keys() const {
  std::vector<std::string> keys;
  for (const auto& [key, value] : state_.table) keys.emplace_back(key.str());
  return keys;
}

void TableReader::Complain(std::string_view key, const std::string& problem) {
  const toml::node* node = state_.Find(key);
  state_.Note(node != nullptr ? *node : state_.table, key, problem);
}

}  // namespace xrcm::daemon
