#include "xrcctl/screen.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <string_view>

namespace xrcm::ctl {
namespace {

// Set after the process was suspended, when the lines above the cursor are the shell's.
volatile std::sig_atomic_t resumed = 0;

bool CanRedraw() {
  const char* terminal = std::getenv("TERM");
  return isatty(STDOUT_FILENO) != 0 && terminal != nullptr && std::string_view(terminal) != "dumb";
}

winsize ReadWindowSize() {
  winsize size{};
  const bool known =
      ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_row > 1 && size.ws_col > 0;
  return known ? size : winsize{.ws_row = 24, .ws_col = 80};
}

// A line that wrapped would spoil the count of lines, so any character beyond ASCII counts as wide.
std::string_view CutToWidth(std::string_view line, size_t columns) {
  size_t width = 0;
  for (size_t i = 0; i < line.size(); ++i) {
    const auto byte = static_cast<unsigned char>(line[i]);
    if ((byte & 0xc0) != 0x80) width += byte < 0x80 ? 1 : 2;
    if (width > columns) return line.substr(0, i);
  }
  return line;
}

}  // namespace

Screen::Screen() : redraws_(CanRedraw()) {
  if (redraws_) std::signal(SIGCONT, [](int) { resumed = 1; });
}

// The cursor rests on the line below the report.
size_t Screen::CountLines() const { return redraws_ ? ReadWindowSize().ws_row - 1 : SIZE_MAX; }

void Screen::Show(const std::vector<std::string>& lines) {
  std::string text;
  if (lines_shown_ != 0) {
    const bool replaces = redraws_ && resumed == 0;
    text = replaces ? "\r\x1b[" + std::to_string(lines_shown_) + "A\x1b[J" : "\n";
  }
  resumed = 0;
  const size_t columns = redraws_ ? ReadWindowSize().ws_col : SIZE_MAX;
  lines_shown_ = std::min(lines.size(), CountLines());
  for (size_t i = 0; i < lines_shown_; ++i) text.append(CutToWidth(lines[i], columns)) += '\n';
  std::cout << text;
}

}  // namespace xrcm::ctl
