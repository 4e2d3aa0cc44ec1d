// Registers the buffers of large messages, and keeps the latest registrations for as long as
// MemoryWatch vouches for their pages. Each endpoint has one, used under the domain's lock.

#ifndef PROVIDER_REGISTRAR_H_
#define PROVIDER_REGISTRAR_H_

#include <infiniband/verbs.h>

#include <array>
#include <list>
#include <memory>

#include "provider/buffers.h"
#include "provider/failure.h"
#include "provider/memory_watch.h"

namespace xrcm::ofi {

using Region = std::shared_ptr<const ibv_mr>;
// One for each segment of a Buffers.
using Regions = std::array<Region, kMaxSegments>;

class Registrar {
 public:
  explicit Registrar(ibv_pd* pd) : pd_(pd) {}
  Registrar(const Registrar&) = delete;
  Registrar& operator=(const Registrar&) = delete;
  ~Registrar() { DropAll(); }

  // `access` is a set of ibv_access_flags.
  Failure Register(const Buffers& buffers, int access, Regions& out);
  // Their keys stop working once nobody holds them.
  void Revoke(const Regions& regions);

  // Lets go of memory that the application has freed.
  void DropStale();

 private:
  struct Entry {
    PageRange range;
    int access;
    Region region;
  };
  using Entries = std::list<Entry>;

  Region Find(PageRange range, int access);
  Region Create(PageRange range, int access);
  void Keep(const Entry& entry);
  Entries::iterator Drop(Entries::iterator entry);
  void DropAll();

  ibv_pd* const pd_;
  MemoryWatch* watch_ = nullptr;  // From the first large message on.
  MemoryWatch::Cursor cursor_;
  Entries kept_;  // The most recently used first.
  size_t kept_bytes_ = 0;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_REGISTRAR_H_
