// Commands for what a careless host process does.
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>

#include "tests/cluster/rank/rank.h"

namespace xrcm::rank {
namespace {

// Gives the pid of a child that lingers, or else the exit status of one that tries its handles.
Json Fork(const Json& in) {
  const bool linger = in.value("linger", false);
  const pid_t child = fork();
  if (child == 0 && linger) {
    close(STDOUT_FILENO);
    close(STDERR_FILENO);
    alarm(300);
    pause();
  }
  if (child == 0) {
    const State& all = state();
    ibv_send_wr wr{.opcode = IBV_WR_SEND};
    ibv_recv_wr receive{};
    xrcm_completion done{};
    uint32_t qpn = 0;
    const int codes[] = {xrcm_post(all.destinations.at(0), &wr, nullptr),
                         -xrcm_poll(all.endpoints.at(0), &done, 1),
                         xrcm_create_rcv_qp(all.domain, &qpn),
                         xrcm_post_receive(all.queues.at(0).handle, &receive, nullptr),
                         xrcm_connect(all.destinations.data(), 1, 0, 0),
                         xrcm_release(all.destinations.at(0)),
                         xrcm_destroy_endpoint(all.endpoints.at(0)),
                         xrcm_destroy_queue(all.queues.at(0).handle),
                         xrcm_close_domain(all.domain)};
    // Not _exit: the handlers that run at exit must leave the parent alone too.
    std::exit(std::ranges::count(codes, ECHILD) == std::ssize(codes) ? ECHILD : 1);
  }
  if (linger) return child;
  int status = 0;
  waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

// Gives each call's errno.
Json PassNulls(const Json&) {
  xrcm_domain* domain = state().domain;
  xrcm_queue* queue = state().queues.at(0).handle;
  xrcm_endpoint* endpoint = state().endpoints.at(0);
  xrcm_destination* destination = state().destinations.at(0);
  const xrcm_address nowhere{}, somewhere{"n0"};
  ibv_qp_attr attr{};
  ibv_qp_init_attr init{};
  ibv_send_wr wr{};
  uint32_t qpn = 0;
  Json codes;
#define TRY(call) codes[#call] = (call)
  TRY(xrcm_open_domain(nullptr, O_CREAT, nullptr, &domain));
  TRY(xrcm_open_domain("job", O_CREAT, nullptr, nullptr));
  TRY(xrcm_close_domain(nullptr));
  TRY(xrcm_default_domain(nullptr, 1));
  TRY(xrcm_query_port(domain, nullptr));
  TRY(xrcm_create_rcv_qp(nullptr, &qpn));
  TRY(xrcm_create_rcv_qp(domain, nullptr));
  TRY(xrcm_modify_rcv_qp(nullptr, 1, &attr, 0));
  TRY(xrcm_modify_rcv_qp(domain, 1, nullptr, 0));
  TRY(xrcm_query_rcv_qp(domain, 1, nullptr, 0, &init));
  TRY(xrcm_query_rcv_qp(domain, 1, &attr, 0, nullptr));
  TRY(xrcm_reg_rcv_qp(nullptr, 1));
  TRY(xrcm_unreg_rcv_qp(nullptr, 1));
  TRY(xrcm_create_queue(domain, nullptr, nullptr));
  TRY(xrcm_destroy_queue(nullptr));
  TRY(xrcm_post_receive(queue, nullptr, nullptr));
  TRY(xrcm_publish(queue, 9, 0, nullptr, 1));
  TRY(xrcm_queue_address(queue, nullptr));
  TRY(xrcm_arm_queue(nullptr, 1));
  TRY(xrcm_create_endpoint(domain, nullptr, nullptr));
  TRY(xrcm_destroy_endpoint(nullptr));
  TRY(xrcm_query_endpoint(endpoint, nullptr));
  TRY(xrcm_resolve(endpoint, nullptr, 1, 0, 0, &destination));
  TRY(xrcm_resolve(endpoint, &nowhere, 1, 0, 0, &destination));
  TRY(xrcm_resolve(endpoint, &somewhere, 1, 0, 0, nullptr));
  TRY(xrcm_connect(nullptr, 1, 0, 0));
  TRY(xrcm_disconnect(endpoint, nullptr));
  TRY(xrcm_release(nullptr));
  TRY(xrcm_destination_error(nullptr));
  TRY(xrcm_destination_address(destination, nullptr));
  TRY(xrcm_query_qp(destination, nullptr, 0, &init));
  TRY(xrcm_post(nullptr, &wr, nullptr));
  TRY(xrcm_post(destination, nullptr, nullptr));
  TRY(-xrcm_poll(endpoint, nullptr, 1));
  TRY(xrcm_flush(nullptr));
  TRY(xrcm_query_in_flight(destination, nullptr));
  TRY(xrcm_cut_connection(nullptr));
  TRY(xrcm_abandon_queue(nullptr));
  TRY(xrcm_next_event(domain, nullptr));
  return codes;
}

}  // namespace

Commands HostCommands() { return {{"fork", Fork}, {"pass_nulls", PassNulls}}; }

}  // namespace xrcm::rank
