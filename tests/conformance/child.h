// A forked process that a test talks to. It belongs to the test's thread, and dies with its handle.
// It holds a copy of every descriptor that was open at the fork, so fork before opening a device.

#ifndef TESTS_CONFORMANCE_CHILD_H_
#define TESTS_CONFORMANCE_CHILD_H_

#include <sys/types.h>

#include <cstddef>
#include <functional>

namespace conformance {

// One end of the line between the two processes. It throws if the other has gone or stays silent.
class Line {
 public:
  template <typename T>
  void Write(const T& value) const {
    Send(&value, sizeof(value));
  }
  template <typename T>
  T Read() const {
    T value;
    Receive(&value, sizeof(value));
    return value;
  }

 protected:
  friend class Child;

  int socket_ = -1;

 private:
  void Send(const void* data, size_t size) const;
  void Receive(void* data, size_t size) const;
};

class Child : public Line {
 public:
  // The child exits with 0 when `body` returns, and with 1 if it throws.
  explicit Child(const std::function<void(const Line& parent)>& body);
  Child(const Child&) = delete;
  ~Child();

  pid_t pid() const { return pid_; }

  // Each returns once it has taken effect. Wait gives the status of waitpid.
  void Stop() const;
  void Continue() const;
  void Kill();
  int Wait();

 private:
  pid_t pid_;
};

// For a child that has done its part and must keep its objects.
[[noreturn]] void Idle();

}  // namespace conformance

#endif  // TESTS_CONFORMANCE_CHILD_H_
