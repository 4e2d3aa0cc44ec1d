#include "base/escape.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <utility>

namespace xrcm {
namespace {

constexpr std::array<std::pair<char32_t, char32_t>, 8> kUnsafe = {{
    {0x0000, 0x001f},    // C0 controls.
    {0x007f, 0x009f},    // DEL and the C1 controls; U+009B starts a terminal sequence.
    {0x061c, 0x061c},    // Arabic letter mark.
    {0x200b, 0x200f},    // Zero-width characters and direction marks.
    {0x2028, 0x202e},    // Line separators and direction overrides.
    {0x2060, 0x206f},    // Invisible operators and direction isolates.
    {0xfeff, 0xfeff},    // Byte order mark.
    {0xe0000, 0xe007f},  // Tags.
}};

struct Character {
  char32_t code = 0;
  size_t length = 0;  // In bytes; 0 if they are not UTF-8.
};

Character FirstCharacter(std::string_view text) {
  constexpr std::array<char32_t, 5> kSmallest = {0, 0, 0x80, 0x800, 0x10000};
  const auto lead = static_cast<unsigned char>(text[0]);
  const size_t ones = std::countl_one(lead);
  const size_t length = std::max<size_t>(ones, 1);
  if (ones == 1 || length > 4 || length > text.size()) return {};
  char32_t code = lead & (0x7f >> ones);
  for (const char byte : text.substr(1, length - 1)) {
    if ((byte & 0xc0) != 0x80) return {};
    code = code << 6 | (byte & 0x3f);
  }
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  if (code < kSmallest[length] || code > 0x10ffff || surrogate) return {};
  return {code, length};
}

// The length in bytes of the character that starts `text`, or 0 if it must be escaped.
size_t SafeLength(std::string_view text) {
  const Character first = FirstCharacter(text);
  const bool unsafe = std::ranges::any_of(kUnsafe, [&](const auto& range) {
    return first.code >= range.first && first.code <= range.second;
  });
  return unsafe ? 0 : first.length;
}

std::string EscapeByte(unsigned char byte) {
  constexpr std::string_view kHex = "0123456789abcdef";
  if (byte == '\n') return "\\n";
  if (byte == '\r') return "\\r";
  if (byte == '\t') return "\\t";
  return {'\\', 'x', kHex[byte >> 4], kHex[byte & 0xf]};
}

std::string EscapeWith(std::string_view text, std::string_view after_backslash) {
  std::string out;
  out.reserve(text.size());
  while (!text.empty()) {
    const size_t length = SafeLength(text);
    if (length == 0) {
      out += EscapeByte(text[0]);
    } else {
      if (after_backslash.find(text[0]) != std::string_view::npos) out += '\\';
      out += text.substr(0, length);
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return out;
}

}  // namespace

bool IsUtf8(std::string_view text) {
  while (!text.empty()) {
    const size_t length = FirstCharacter(text).length;
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

std::string Escape(std::string_view text) { return EscapeWith(text, "\\\""); }

std::string Quote(std::string_view text) { return '"' + Escape(text) + '"'; }

std::string Printable(std::string_view text) { return EscapeWith(text, ""); }

}  // namespace xrcm
