// arc4random(3), which glibc has only from 2.36 on. xrcm and Debian's libstdc++ call it. Each
// program or library gets a hidden copy, so that it asks glibc for neither function. Any thread.
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/random.h>

__attribute__((visibility("hidden"))) void arc4random_buf(void* buffer, size_t size) {
  for (size_t filled = 0; filled < size;) {
    const ssize_t got = getrandom((char*)buffer + filled, size - filled, 0);
    // The function has no way to fail, so glibc's aborts too.
    if (got < 0 && errno != EINTR) abort();
    if (got > 0) filled += got;
  }
}

__attribute__((visibility("hidden"))) uint32_t arc4random(void) {
  uint32_t number = 0;
  arc4random_buf(&number, sizeof number);
  return number;
}
