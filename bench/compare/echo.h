// The floor under any design that uses gRPC: an empty unary call to a server that does nothing.
// Both ends use completion queues on one thread, which is gRPC's fastest form: neither hands the
// call to another thread. Failures are thrown.
#ifndef BENCH_COMPARE_ECHO_H_
#define BENCH_COMPARE_ECHO_H_

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <memory>
#include <string>
#include <thread>

namespace xrcm::bench {

inline constexpr char kEchoMethod[] = "/Echo/Call";

// A key or certificate of the enclosing cluster, such as "n0.crt".
std::string Pem(const std::string& name);

std::shared_ptr<grpc::Channel> LocalChannel(const std::string& socket_path);
// A channel with mutual TLS and the enclosing cluster's certificates, from one node to another.
std::shared_ptr<grpc::Channel> TlsChannel(const std::string& address, const std::string& from,
                                          const std::string& to);

// Serves on its own thread: on a Unix socket, and on loopback with the certificate of `node`.
class EchoServer {
 public:
  EchoServer(const std::string& socket_path, const std::string& node);
  ~EchoServer();

  int tls_port() const { return tls_port_; }

 private:
  class Service;

  void Serve();

  std::unique_ptr<Service> service_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  int tls_port_ = 0;
  std::thread thread_;
};

// For one thread. It is connected once it is constructed.
class EchoClient {
 public:
  explicit EchoClient(std::shared_ptr<grpc::Channel> channel, std::string method = kEchoMethod);

  void Call();

 private:
  const std::string method_;
  grpc::GenericStub stub_;
  grpc::CompletionQueue queue_;
};

}  // namespace xrcm::bench

#endif  // BENCH_COMPARE_ECHO_H_
