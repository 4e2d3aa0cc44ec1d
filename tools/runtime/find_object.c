// _dl_find_object, which glibc has only from 2.35 on. Debian's static unwinder calls it, and reads
// only dlfo_eh_frame, so this hidden copy sets nothing else. Any thread.
// NOLINTBEGIN(bugprone-reserved-identifier)
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdbool.h>
#include <stdint.h>

// An unwinder that was built for an older glibc does not call it.
#ifdef DLFO_EH_SEGMENT_TYPE

struct Search {
  uintptr_t address;
  uintptr_t eh_frame;
};

static int SearchObject(struct dl_phdr_info* object, size_t size, void* argument) {
  (void)size;
  struct Search* search = argument;
  bool contains = false;
  search->eh_frame = 0;
  for (int i = 0; i < object->dlpi_phnum; ++i) {
    const ElfW(Phdr)* segment = &object->dlpi_phdr[i];
    const uintptr_t start = object->dlpi_addr + segment->p_vaddr;
    if (segment->p_type == DLFO_EH_SEGMENT_TYPE) search->eh_frame = start;
    if (segment->p_type == PT_LOAD && search->address - start < segment->p_memsz) contains = true;
  }
  return contains;
}

__attribute__((visibility("hidden"))) int _dl_find_object(void* address,
                                                          struct dl_find_object* result) {
  struct Search search = {.address = (uintptr_t)address};
  if (!dl_iterate_phdr(SearchObject, &search)) return -1;
  *result = (struct dl_find_object){.dlfo_eh_frame = (void*)search.eh_frame};
  return 0;
}

#endif
// NOLINTEND(bugprone-reserved-identifier)
