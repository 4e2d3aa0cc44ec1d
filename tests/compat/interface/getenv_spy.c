/* Preloaded into a program, this appends "PROGRAM reads VARIABLE" to the file SPY_LOG for each
 * variable that the program looks up. The compiler's command line defines SPY_LOG. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

char* getenv(const char* name) {
  const int saved_errno = errno;
  const int log = open(SPY_LOG, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  dprintf(log, "%s reads %s\n", program_invocation_short_name, name);
  close(log);
  errno = saved_errno;

  const size_t length = strlen(name);
  for (char** entry = environ; entry != NULL && *entry != NULL; ++entry) {
    if (strncmp(*entry, name, length) == 0 && (*entry)[length] == '=') return *entry + length + 1;
  }
  return NULL;
}

char* secure_getenv(const char* name) { return getenv(name); }
