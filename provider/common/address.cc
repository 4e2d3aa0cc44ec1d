#include "provider/common/address.h"

#include <array>
#include <ranges>

#include "base/hostlist.h"
#include "provider/common/stable_hash.h"

namespace xrcm::ofi {
namespace {

// A name that is too long for Address::node is stored there as kPacked and one big-endian number.
// The number's digits are the name's characters, each as 1 plus its place in kAlphabet.
constexpr char kPacked = '\xff';
constexpr std::string_view kAlphabet =
    "-.0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ_abcdefghijklmnopqrstuvwxyz";
constexpr unsigned kBase = kAlphabet.size() + 1;
using Number = std::array<uint8_t, sizeof(Address::node) - 1>;

// A digit takes 6.05 bits, and the number has 400.
constexpr size_t kLongestPacked = 66;
static_assert(kMaxNodeName <= kLongestPacked);

void AppendDigit(Number& number, unsigned digit) {
  unsigned carry = digit;
  for (uint8_t& byte : std::views::reverse(number)) {
    carry += byte * kBase;
    byte = static_cast<uint8_t>(carry);
    carry >>= 8;
  }
}

unsigned RemoveLastDigit(Number& number) {
  unsigned remainder = 0;
  for (uint8_t& byte : number) {
    remainder = remainder << 8 | byte;
    byte = static_cast<uint8_t>(remainder / kBase);
    remainder %= kBase;
  }
  return remainder;
}

}  // namespace

Address Address::ServiceName() const {
  StableHash hash;
  for (const char c : node) hash.Add(static_cast<uint8_t>(c));
  hash.Add(static_cast<uint8_t>(rank >> 8));
  hash.Add(static_cast<uint8_t>(rank));
  Address name = *this;
  name.id = std::max<uint64_t>(hash.value, 1);
  return name;
}

// Version 1 had no such field. In its place was padding, or the last character of a name.
uint32_t Address::protocol_version() const {
  return version == 0 || version >= kAlphabet.front() ? 1 : version;
}

std::string Address::node_name() const {
  if (node[0] != kPacked) return {node, strnlen(node, sizeof(node))};
  Number number;
  std::memcpy(number.data(), node + 1, number.size());
  std::string name;
  while (const unsigned digit = RemoveLastDigit(number)) name += kAlphabet[digit - 1];
  std::ranges::reverse(name);
  return name;
}

bool Address::SetNodeName(std::string_view name) {
  std::ranges::fill(node, '\0');
  if (name.size() <= sizeof(node)) {
    std::ranges::copy(name, node);
    return true;
  }
  if (name.size() > kLongestPacked || name.find_first_not_of(kAlphabet) != name.npos) return false;
  Number number = {};
  for (const char c : name) AppendDigit(number, static_cast<unsigned>(kAlphabet.find(c)) + 1);
  node[0] = kPacked;
  std::memcpy(node + 1, number.data(), number.size());
  return true;
}

std::string Address::ToString() const {
  std::string name = node_name();
  std::ranges::replace_if(name, [](char c) { return c <= ' ' || c > '~'; }, '?');
  return "xrcm://" + name + ":" + std::to_string(rank);
}

}  // namespace xrcm::ofi
