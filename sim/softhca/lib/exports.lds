/* No version name: with one of its own, programs would bind to the real libraries instead. */
{
global:
  ibv_*;
  _ibv_*;
  verbs_open_device;
  rdma_*;
  getifaddrs;
local:
  *;
};
