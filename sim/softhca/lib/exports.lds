/* No version name: with one of its own, programs would bind to the real libraries instead. */
{
global:
  ibv_*;
  _ibv_*;
  verbs_open_device;
  rdma_*;
  getifaddrs;
  getrlimit;
  /* See memory_calls.cc. */
  brk; sbrk; free; realloc; malloc_trim;
  madvise; mmap; mmap64; mremap; munmap; shmat; shmdt; syscall;
local:
  *;
};
