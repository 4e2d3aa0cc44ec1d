// Files and system calls whose failure ends a benchmark. They throw.
#ifndef BENCH_SYSTEM_H_
#define BENCH_SYSTEM_H_

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <system_error>

namespace xrcm::bench {

// For calls that give -1 and errno.
inline int CheckSystem(long result, const std::string& what) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), what);
  return static_cast<int>(result);
}

// For calls that give an errno.
inline void CheckCode(int code, const char* what) {
  if (code != 0) throw std::system_error(code, std::generic_category(), what);
}

inline std::string ReadText(const std::string& path) {
  std::ifstream file(path);
  CheckSystem(file ? 0 : -1, path);
  std::ostringstream text;
  text << file.rdbuf();
  return text.str();
}

// The number on a line such as "RssAnon:  1204 kB".
inline double ReadField(const std::string& path, const std::string& name) {
  const std::string text = "\n" + ReadText(path);
  const size_t at = text.find("\n" + name + ":");
  if (at == std::string::npos) throw std::runtime_error(path + " has no " + name);
  return std::stod(text.substr(at + name.size() + 2));
}

inline std::filesystem::path ThisProgram() { return std::filesystem::canonical("/proc/self/exe"); }

}  // namespace xrcm::bench

#endif  // BENCH_SYSTEM_H_
