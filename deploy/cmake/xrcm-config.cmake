# find_package(xrcm) gives the target xrcm::xrcm: libxrcm, its headers and libibverbs.
# Paths are relative to this file, so the installed tree can be moved.
if(TARGET xrcm::xrcm)
  return()
endif()

find_path(xrcm_IBVERBS_INCLUDE_DIR infiniband/verbs.h)
find_library(xrcm_IBVERBS_LIBRARY ibverbs)
if(NOT xrcm_IBVERBS_INCLUDE_DIR OR NOT xrcm_IBVERBS_LIBRARY)
  set(xrcm_FOUND FALSE)
  set(xrcm_NOT_FOUND_MESSAGE
    "xrcm needs the development files of libibverbs (rdma-core-devel or libibverbs-dev)")
  return()
endif()

get_filename_component(_xrcm_lib "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_xrcm_lib "${_xrcm_lib}/../.." ABSOLUTE)
get_filename_component(_xrcm_include "${_xrcm_lib}/../include" ABSOLUTE)

add_library(xrcm::xrcm SHARED IMPORTED)
set_target_properties(xrcm::xrcm PROPERTIES
  IMPORTED_LOCATION "${_xrcm_lib}/libxrcm.so.0"
  IMPORTED_SONAME libxrcm.so.0
  INTERFACE_INCLUDE_DIRECTORIES "${_xrcm_include};${xrcm_IBVERBS_INCLUDE_DIR}"
  INTERFACE_LINK_LIBRARIES "${xrcm_IBVERBS_LIBRARY}")
unset(_xrcm_lib)
unset(_xrcm_include)
