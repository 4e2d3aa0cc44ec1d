/* `xrcm-sim mpirun` preloads this into the ranks of a job over verbs;ofi_rxm.
 *
 * Open MPI takes each entry of fi_getinfo's list for another adapter on the same network, and deals
 * them out to the ranks in turn. But the verbs provider lists a device's XRC and RC domains side by
 * side, and every rail, and ranks on different ones cannot connect. Neither has a setting against
 * that. So this keeps only the entries of the first domain, which is the one that
 * FI_VERBS_PREFER_XRC prefers.
 */
#include <dlfcn.h>
#include <rdma/fabric.h>
#include <stdbool.h>
#include <string.h>

static bool IsRxm(const struct fi_info* info) {
  const char* const provider = info->fabric_attr->prov_name;
  return provider != NULL && strcmp(provider, "verbs;ofi_rxm") == 0 &&
         info->domain_attr->name != NULL;
}

__attribute__((visibility("default"))) int fi_getinfo(uint32_t version, const char* node,
                                                      const char* service, uint64_t flags,
                                                      const struct fi_info* hints,
                                                      struct fi_info** list) {
  /* MPI may have loaded libfabric privately, where RTLD_NEXT does not reach it. */
  void* const library = dlopen("libfabric.so.1", RTLD_LAZY | RTLD_NOLOAD);
  __typeof__(fi_getinfo)* const get_info = dlsym(library, "fi_getinfo");
  __typeof__(fi_freeinfo)* const free_info = dlsym(library, "fi_freeinfo");
  dlclose(library);

  const int result = get_info(version, node, service, flags, hints, list);
  const char* domain = NULL;
  for (struct fi_info** link = list; result == 0 && *link != NULL;) {
    struct fi_info* const info = *link;
    if (IsRxm(info) && domain == NULL) domain = info->domain_attr->name;
    if (IsRxm(info) && strcmp(info->domain_attr->name, domain) != 0) {
      *link = info->next;
      info->next = NULL;
      free_info(info);
    } else {
      link = &info->next;
    }
  }
  return result;
}
