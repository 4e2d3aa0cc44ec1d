// Standard output as the place of a report that is renewed. On a terminal each report replaces the
// last, and is cut to fit. Elsewhere the reports follow each other, whole. For one thread.
//
// It only moves the cursor and erases, and changes no mode. So the terminal needs no restoring,
// however the process ends, and the last report stays in view.
#ifndef XRCCTL_SCREEN_H_
#define XRCCTL_SCREEN_H_

#include <cstddef>
#include <string>
#include <vector>

namespace xrcm::ctl {

class Screen {
 public:
  Screen();

  // How many lines a report may have.
  size_t CountLines() const;
  // The lines must be printable UTF-8.
  void Show(const std::vector<std::string>& lines);

 private:
  const bool redraws_;
  size_t lines_shown_ = 0;
};

}  // namespace xrcm::ctl

#endif  // XRCCTL_SCREEN_H_
