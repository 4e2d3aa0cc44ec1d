// Makes a user's text safe for a log line or a terminal. Any thread may call these.
#ifndef BASE_ESCAPE_H_
#define BASE_ESCAPE_H_

#include <string>
#include <string_view>

namespace xrcm {

bool IsUtf8(std::string_view text);

// Gives one line of valid UTF-8 from which `text` can be recovered. Backslashes, double quotes,
// control characters, characters that are invisible or reorder a line, and bytes that are not
// UTF-8 become \\, \", \n, \r, \t or \xHH.
std::string Escape(std::string_view text);

// Escape(text) in double quotes: how a name appears in a sentence.
std::string Quote(std::string_view text);

// For a sentence whose names should have been quoted already, such as another process's error
// message: as Escape, but leaves backslashes and quotes alone.
std::string Printable(std::string_view text);

}  // namespace xrcm

#endif  // BASE_ESCAPE_H_
