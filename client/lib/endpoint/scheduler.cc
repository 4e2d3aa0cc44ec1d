#include "client/lib/endpoint/scheduler.h"

#include <new>

namespace xrcm::client {

Scheduler::Scheduler(Domain& domain)
    : mailbox_(std::make_shared<Mailbox>([&domain] { domain.daemon().Wake(); })),
      domain_(domain),
      verbs_(domain.verbs_thread()) {}

void Scheduler::RunTasks() {
  if (mailbox_->out_of_memory()) throw std::bad_alloc();
  for (const Mailbox::Task& task : mailbox_->Take()) task();
}

void Scheduler::Block(Deadline deadline, const std::function<bool()>& step) {
  const auto unblock = [](bool* blocked) { *blocked = false; };
  const std::unique_ptr<bool, decltype(unblock)> scope(&blocked_, unblock);
  blocked_ = true;
  while (!step() && Clock::now() < deadline &&
         domain_.daemon().Wait(deadline, [this] { return mailbox_->HasNews(); })) {
    RunTasks();
  }
}

void Scheduler::RunVerbs(std::function<void()> job) {
  if (blocked_) return job();
  verbs_.Run([this, job = std::move(job)] {
    try {
      job();
    } catch (const std::bad_alloc&) {
      mailbox_->ReportOutOfMemory();
    }
  });
}

void Scheduler::After(Milliseconds pause, Mailbox::Task task) {
  domain_.timers().After(pause,
                         [mailbox = mailbox_, task = std::move(task)] { mailbox->Post(task); });
}

void Scheduler::Close() {
  verbs_.Cancel();
  mailbox_->Close();
}

}  // namespace xrcm::client
