// Debian's libnghttp2.a is compiled for executables, and reads `stderr` as if it were defined in
// the same file. The linker's --wrap points it at this copy, which is. Set once, at load.
#include <stdio.h>

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names.
extern FILE* __real_stderr;
__attribute__((visibility("hidden"))) FILE* __wrap_stderr;
// NOLINTEND(bugprone-reserved-identifier)

__attribute__((constructor)) static void CopyStderr(void) { __wrap_stderr = __real_stderr; }
