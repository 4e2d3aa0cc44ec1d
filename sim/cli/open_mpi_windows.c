/* `xrcm-sim mpirun` preloads this into the ranks of Open MPI 4.1.0 to 4.1.4.
 *
 * In 4.1.4, osc rdma hangs on the first access to a dynamic window on another host, over any
 * network: it takes the target's list of regions exclusively, and then waits to take it shared
 * (Open MPI's issue 10328). No setting chooses a component by the kind of window, and osc pt2pt for
 * all of them would give up RMA and MPI_THREAD_MULTIPLE. So this lowers osc rdma's priority while
 * such a window is made, and osc pt2pt gets only those.
 *
 * It wraps the function below all language bindings, which leaves the PMPI names to profilers.
 * Those releases are finished, so their internal functions will not change.
 */
#include <dlfcn.h>
#include <stdbool.h>
#include <stddef.h>

/* libmpi may have been loaded privately, as by Python, where RTLD_NEXT does not reach it. */
static void* Find(const char* name) {
  void* const library = dlopen("libmpi.so.40", RTLD_LAZY | RTLD_NOLOAD);
  void* const symbol = dlsym(library, name);
  dlclose(library);
  return symbol;
}

/* Every member gets the same answer, and so chooses the same component. */
static bool SpansHosts(void* communicator) {
  int (*const get_group)(void*, void**) = Find("PMPI_Comm_group");
  bool (*const has_remote_peers)(void*) = Find("ompi_group_have_remote_peers");
  int (*const free_group)(void**) = Find("PMPI_Group_free");
  void* group = NULL;
  if (get_group(communicator, &group) != 0) return false;
  const bool spans = has_remote_peers(group);
  free_group(&group);
  return spans;
}

/* Null if osc rdma is not loaded. */
static int* FindRdmaPriority(void) {
  int (*const find_variable)(const char*, int*) = Find("mca_base_var_find_by_name");
  int (*const get_storage)(int, int**, void*, void*) = Find("mca_base_var_get_value");
  int index = 0;
  int* priority = NULL;
  if (find_variable("osc_rdma_priority", &index) == 0) get_storage(index, &priority, NULL, NULL);
  return priority;
}

__attribute__((visibility("default"))) int ompi_win_create_dynamic(void* info, void* communicator,
                                                                   void* window) {
  int (*const create)(void*, void*, void*) = Find("ompi_win_create_dynamic");
  int* const priority = SpansHosts(communicator) ? FindRdmaPriority() : NULL;
  if (priority == NULL) return create(info, communicator, window);
  const int usual = *priority;
  *priority = 0;
  const int result = create(info, communicator, window);
  *priority = usual;
  return result;
}
