// A completion queue, which grows as needed and keeps errors in order with the other entries. Its
// entry points take the domain's lock and make progress; the Push functions need it held.

#ifndef PROVIDER_API_COMPLETION_QUEUE_H_
#define PROVIDER_API_COMPLETION_QUEUE_H_

#include <atomic>
#include <deque>
#include <optional>
#include <vector>

#include "provider/api/domain.h"
#include "provider/api/error_data.h"
#include "provider/api/wait_object.h"
#include "provider/common/failure.h"

namespace xrcm::ofi {

class CompletionQueue : public fid_cq, public Parent {
 public:
  using Fid = fid_cq;

  static int Open(fid_domain* domain, fi_cq_attr* attr, fid_cq** out, void* context);

  const Domain* domain() const { return domain_.get(); }

  void Push(const fi_cq_tagged_entry& fields, fi_addr_t source) {
    // With the growth out of line, the usual push saves no registers and copies the entry once.
    if (entries_.size() == entries_.capacity()) [[unlikely]]
      return GrowAndPush(fields, source);
    // Field by field, since a wide load of fields that were just stored one by one stalls the CPU.
    entries_.emplace_back(fi_cq_tagged_entry{fields.op_context, fields.flags, fields.len,
                                             fields.buf, fields.data, fields.tag},
                          source, false);
    wait_.WakeIfArmed();
  }
  void Push(const fi_cq_tagged_entry& fields, fi_addr_t source, const Failure& failure);
  // For FI_SOURCE_ERR: a success that is reported as an error, with its sender's address.
  void PushUnknownSource(const fi_cq_tagged_entry& fields, const Address& sender);
  // Makes one read fail with this code, once the entries have been read.
  void PushErrorWithoutEntry(int code) {
    error_without_entry_ = code;
    wait_.WakeIfArmed();
  }
  // Whether a read would give anything but -FI_EAGAIN. It needs the lock too, and takes the result
  // of Domain::Progress.
  bool IsReadable(bool any_failed) const;

  WaitObject& wait_object() { return wait_; }
  int Control(int command, void* argument) { return wait_.Control(command, argument); }
  // -FI_EAGAIN if there is something to read, or a signal that no wait has returned for.
  int ArmUnlessReady();

 private:
  struct Entry {
    fi_cq_tagged_entry fields;
    fi_addr_t source;
    bool failed;
  };
  struct Error {
    Failure failure;
    std::optional<Address> unknown_source;
  };

  CompletionQueue(Domain* domain, const fi_cq_attr& attr, void* context);

  // Every poll comes through here, and Domain::Progress has too many callers to be inlined unasked.
  [[gnu::flatten]] static ssize_t Read(fid_cq* cq, void* buffer, size_t count, fi_addr_t* sources);
  static ssize_t WaitAndRead(fid_cq* cq, void* buffer, size_t count, fi_addr_t* sources,
                             const void* condition, int timeout_ms);
  static ssize_t ReadError(fid_cq* cq, fi_cq_err_entry* out, uint64_t flags);
  static int Signal(fid_cq* cq);

  [[gnu::noinline]] void GrowAndPush(const fi_cq_tagged_entry& fields, fi_addr_t source);
  void PushError(const fi_cq_tagged_entry& fields, fi_addr_t source, Error error);
  int ArmUnlessReadable();
  // A short cut for what an MPI finds when it waits for one message. False if it does not apply.
  bool TakeOnlyEntry(void* buffer, size_t count, const fi_addr_t* sources);
  // There must be an unread entry. Out of line, to keep an empty read short.
  [[gnu::noinline]] ssize_t Take(char* buffer, size_t count, fi_addr_t* sources);
  // What a read of `count` entries gives when there is none: an error, or -FI_EAGAIN.
  [[gnu::noinline]] int TakeError(size_t count);
  // Erases the entries that have been read, once they are half of all. So `entries_` is empty
  // whenever none is unread.
  void DropTaken();

  const Use<Domain> domain_;
  const size_t entry_size_;
  std::vector<Entry> entries_;
  size_t taken_ = 0;          // Entries at the front that have been read.
  std::deque<Error> errors_;  // One for each failed entry.
  int error_without_entry_ = 0;
  std::atomic<uint64_t> signals_ = 0;
  std::atomic<bool> signal_unheard_ = false;
  ErrorData error_data_;
  WaitObject wait_;
};

}  // namespace xrcm::ofi

#endif  // PROVIDER_API_COMPLETION_QUEUE_H_
