/* Uses <xrcm/counters.h> as a runtime would. It reads commands, and answers each with a number.
 *
 *   open, close    open or close the domain, and give the errno
 *   share          gives the errno of xrcm_share_counters
 *   count NODES    counts one message to each of x0, x1 and so on; gives the number of entries
 *   fork           a child destroys its copy of the counters; gives the child's exit status
 *   scribble BYTE  fills all but the client's id with that byte, as a stray write might
 *   destroy        destroys the counters, and makes new ones
 */
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <xrcm/counters.h>
#include <xrcm/xrcm.h>

static struct xrcm_domain* domain;
static struct xrcm_counters* counters;

static int count(int nodes) {
  for (int i = 0; i < nodes; ++i) {
    char name[16];
    snprintf(name, sizeof name, "x%d", i);
    ++xrcm_traffic_with(counters, name)->messages_sent;
  }
  return (int)counters->node_count;
}

static int destroy_in_child(void) {
  if (fork() == 0) {
    xrcm_destroy_counters(counters);
    _exit(0);
  }
  int status = -1;
  wait(&status);
  return status;
}

static int scribble(int byte) {
  const uint64_t id = counters->client_id;
  memset(counters, byte, sizeof *counters);
  counters->client_id = id;
  counters->waits[counters->wait_serial % 2].operation = XRCM_OPERATION_SEND;
  return 0;
}

static int run(const char* line) {
  int number = 0;
  if (strcmp(line, "open\n") == 0) return xrcm_open_domain("counted", O_CREAT, NULL, &domain);
  if (strcmp(line, "close\n") == 0) return xrcm_close_domain(domain);
  if (strcmp(line, "share\n") == 0) return xrcm_share_counters(domain, counters);
  if (strcmp(line, "fork\n") == 0) return destroy_in_child();
  if (sscanf(line, "count %d", &number) == 1) return count(number);
  if (sscanf(line, "scribble %d", &number) == 1) return scribble(number);
  if (strcmp(line, "destroy\n") != 0) return -1;
  xrcm_destroy_counters(counters);
  return xrcm_create_counters(&counters);
}

int main(void) {
  if (xrcm_create_counters(&counters) != 0) return 1;
  for (char line[64]; fgets(line, sizeof line, stdin) != NULL; fflush(stdout)) {
    printf("%d\n", run(line));
  }
  xrcm_destroy_counters(counters);
  return 0;
}
