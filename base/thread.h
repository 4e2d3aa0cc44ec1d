// Starts a thread inside someone else's process. Any thread may call it.
#ifndef BASE_THREAD_H_
#define BASE_THREAD_H_

#include <pthread.h>

namespace xrcm {

// The new thread takes none of the application's signals. Only its own faults, such as SIGSEGV,
// still reach the application's crash handler. Returns 0 or an errno.
int StartThread(const char* name, void* (*body)(void*), void* argument, pthread_t& thread);

}  // namespace xrcm

#endif  // BASE_THREAD_H_
