/* MPI programs for the tests of defaults and of failures. The first argument picks one.
 *
 *   spawn          rank 0 prints "worker on NODE" for each of two processes that the job spawns
 *   accept FILE    opens a port, writes its name to FILE, and trades with the job that connects
 *   connect FILE   the other side
 *   swap SIZE      prints "ready", waits for a file named "go", and swaps SIZE bytes in pairs
 *   again SIZE     the same, after a first swap
 *   relay          prints "ready". Rank 0 then waits in MPI_Recv for 12 bytes, which rank 1 sends
 *                  once there is a file named "go"
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { kCount = 25000, kWorkers = 2, kNameSize = 64 };

static int rank;

// In one write. MPICH leaves stdout unbuffered, so with puts the ranks' lines would mix.
static void say_ready(void) {
  fputs("ready\n", stdout);
  fflush(stdout);
}

static void await_file(const char* path) {
  while (access(path, F_OK) != 0) usleep(10000);
}

/* Each side of an intercommunicator checks a large array that all ranks of the other add to. */
static void trade(MPI_Comm other) {
  static int out[kCount], in[kCount];
  int others;
  MPI_Comm_remote_size(other, &others);
  for (int i = 0; i < kCount; ++i) out[i] = i;
  MPI_Allreduce(out, in, kCount, MPI_INT, MPI_SUM, other);
  for (int i = 0; i < kCount; ++i) {
    if (in[i] != i * others) MPI_Abort(MPI_COMM_WORLD, 3);
  }
}

static void spawn(char** argv) {
  char node[kNameSize] = "";
  MPI_Comm other;
  MPI_Comm_get_parent(&other);
  if (other != MPI_COMM_NULL) {
    snprintf(node, sizeof node, "%s", getenv("XRCM_NODE"));
    MPI_Send(node, sizeof node, MPI_CHAR, 0, 0, other);
  } else {
    MPI_Comm_spawn(argv[0], argv + 1, kWorkers, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &other,
                   MPI_ERRCODES_IGNORE);
    for (int worker = 0; rank == 0 && worker < kWorkers; ++worker) {
      MPI_Recv(node, sizeof node, MPI_CHAR, worker, 0, other, MPI_STATUS_IGNORE);
      printf("worker on %s\n", node);
    }
  }
  trade(other);
  MPI_Comm_disconnect(&other);
}

static void meet(int accepts, const char* path) {
  char port[MPI_MAX_PORT_NAME] = "";
  MPI_Comm other;
  if (accepts) {
    if (rank == 0) {
      MPI_Open_port(MPI_INFO_NULL, port);
      /* A symbolic link appears with all of its content at once. */
      if (symlink(port, path) != 0) MPI_Abort(MPI_COMM_WORLD, 4);
    }
    MPI_Comm_accept(port, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &other);
  } else {
    while (readlink(path, port, sizeof port - 1) < 0) usleep(10000);
    MPI_Comm_connect(port, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &other);
  }
  trade(other);
  MPI_Comm_disconnect(&other);
  if (rank == 0) puts("met");
}

/* With two nodes, every rank's partner is on the other one. */
static void swap(int bytes) {
  static char out[1 << 20], in[1 << 20];
  int size;
  MPI_Request receive;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  const int partner = (rank + size / 2) % size;
  MPI_Irecv(in, bytes, MPI_CHAR, partner, 0, MPI_COMM_WORLD, &receive);
  MPI_Send(out, bytes, MPI_CHAR, partner, 0, MPI_COMM_WORLD);
  MPI_Wait(&receive, MPI_STATUS_IGNORE);
}

static void relay(void) {
  char bytes[12] = "";
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == 0) {
    say_ready();
    MPI_Recv(bytes, sizeof bytes, MPI_CHAR, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  } else if (rank == 1) {
    await_file("go");
    MPI_Send(bytes, sizeof bytes, MPI_CHAR, 0, 0, MPI_COMM_WORLD);
  }
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (strcmp(argv[1], "spawn") == 0) {
    spawn(argv);
  } else if (strcmp(argv[1], "relay") == 0) {
    relay();
  } else if (strcmp(argv[1], "swap") == 0 || strcmp(argv[1], "again") == 0) {
    if (strcmp(argv[1], "again") == 0) swap(atoi(argv[2]));
    say_ready();
    await_file("go");
    swap(atoi(argv[2]));
  } else {
    meet(strcmp(argv[1], "accept") == 0, argv[2]);
  }
  MPI_Finalize();
  return 0;
}
