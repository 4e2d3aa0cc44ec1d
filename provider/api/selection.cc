#include "provider/api/selection.h"

#include <dlfcn.h>
#include <strings.h>

#include <sstream>
#include <string>

#include "provider/common/log.h"
#include "provider/common/process.h"

namespace xrcm::ofi {
namespace {

// A list has commas between its names. With a leading '^', it names the providers to leave out.
bool ListsUs(std::string_view list) {
  if (list.starts_with('^')) return false;
  std::istringstream names{std::string(list)};
  for (std::string name; std::getline(names, name, ',');) {
    if (strcasecmp(name.c_str(), kProviderName) == 0) return true;
  }
  return false;
}

template <typename Function>
Function* FindFunction(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

// Open MPI also takes its parameters from files, so only it knows their values. Empty if this
// process does not run it.
std::string_view ReadOpenMpiParameter(const char* name) {
  auto* const count = FindFunction<int()>("mca_base_var_get_count");
  auto* const find = FindFunction<int(const char*, int*)>("mca_base_var_find_by_name");
  auto* const get = FindFunction<int(int, void*, void*, void*)>("mca_base_var_get_value");
  // Before MPI_Init it has no parameters, and no table to search.
  if (count == nullptr || find == nullptr || get == nullptr || count() == 0) return {};
  int index = 0;
  const char** value = nullptr;
  if (find(name, &index) != 0 || get(index, static_cast<void*>(&value), nullptr, nullptr) != 0) {
    return {};
  }
  return value != nullptr && *value != nullptr ? *value : "";
}

}  // namespace

bool WasAskedFor(const fi_info& hints) {
  const char* const hinted = hints.fabric_attr != nullptr ? hints.fabric_attr->prov_name : nullptr;
  if (hinted != nullptr && ListsUs(hinted)) return true;
  for (const char* variable :
       {"FI_PROVIDER", "I_MPI_OFI_PROVIDER", "OMPI_MCA_mtl_ofi_provider_include",
        "OMPI_MCA_opal_common_ofi_provider_include"}) {
    if (ListsUs(ReadVariable(variable))) return true;
  }
  return ListsUs(ReadOpenMpiParameter("mtl_ofi_provider_include"));
}

}  // namespace xrcm::ofi
