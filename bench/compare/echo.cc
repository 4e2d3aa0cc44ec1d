#include "bench/compare/echo.h"

#include <grpcpp/impl/service_type.h>

#include <stdexcept>

#include "bench/compare/simulation.h"
#include "bench/system.h"

namespace xrcm::bench {
namespace {

grpc::ByteBuffer EmptyMessage() {
  const grpc::Slice nothing;
  return grpc::ByteBuffer(&nothing, 1);
}

// Without the layers that an empty call has no use for.
grpc::ChannelArguments LeanArguments() {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  return arguments;
}

}  // namespace

std::string Pem(const std::string& name) { return ReadText(ClusterPath("tls/" + name)); }

std::shared_ptr<grpc::Channel> LocalChannel(const std::string& socket_path) {
  return grpc::CreateCustomChannel("unix:" + socket_path, grpc::InsecureChannelCredentials(),
                                   LeanArguments());
}

std::shared_ptr<grpc::Channel> TlsChannel(const std::string& address, const std::string& from,
                                          const std::string& to) {
  grpc::ChannelArguments arguments = LeanArguments();
  arguments.SetSslTargetNameOverride(to);
  return grpc::CreateCustomChannel(
      "ipv4:" + address,
      grpc::SslCredentials({Pem("ca.crt"), Pem(from + ".key"), Pem(from + ".crt")}), arguments);
}

// A registered unary method, as generated code would declare it.
class EchoServer::Service : public grpc::Service {
 public:
  Service() {
    AddMethod(new grpc::internal::RpcServiceMethod(kEchoMethod,
                                                   grpc::internal::RpcMethod::NORMAL_RPC, nullptr));
    MarkMethodAsync(0);
  }
  using grpc::Service::RequestAsyncUnary;
};

EchoServer::EchoServer(const std::string& socket_path, const std::string& node)
    : service_(std::make_unique<Service>()) {
  grpc::SslServerCredentialsOptions tls(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  tls.pem_root_certs = Pem("ca.crt");
  tls.pem_key_cert_pairs = {{Pem(node + ".key"), Pem(node + ".crt")}};
  grpc::ServerBuilder builder;
  builder.AddListeningPort("unix:" + socket_path, grpc::InsecureServerCredentials());
  builder.AddListeningPort("127.0.0.1:0", grpc::SslServerCredentials(tls), &tls_port_);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.RegisterService(service_.get());
  queue_ = builder.AddCompletionQueue();
  server_ = builder.BuildAndStart();
  if (!server_) throw std::runtime_error("cannot serve gRPC on " + socket_path);
  thread_ = std::thread([this] { Serve(); });
}

EchoServer::~EchoServer() {
  server_->Shutdown();
  thread_.join();
  queue_->Shutdown();
  void* tag;
  bool ok;
  while (queue_->Next(&tag, &ok)) {
  }
}

void EchoServer::Serve() {
  struct Call {
    grpc::ServerContext context;
    grpc::ByteBuffer request;
    grpc::ServerAsyncResponseWriter<grpc::ByteBuffer> responder{&context};
    bool answered = false;
  };
  int calls = 0;
  const auto expect_call = [&] {
    auto* call = new Call;
    ++calls;
    service_->RequestAsyncUnary(0, &call->context, &call->request, &call->responder, queue_.get(),
                                queue_.get(), call);
  };
  expect_call();
  void* tag;
  bool ok;
  while (calls > 0 && queue_->Next(&tag, &ok)) {
    auto* call = static_cast<Call*>(tag);
    if (!ok || std::exchange(call->answered, true)) {
      delete call;
      --calls;
      continue;
    }
    call->responder.Finish(EmptyMessage(), grpc::Status::OK, call);
    expect_call();
  }
}

EchoClient::EchoClient(std::shared_ptr<grpc::Channel> channel, std::string method)
    : method_(std::move(method)), stub_(std::move(channel)) {
  Call();
}

void EchoClient::Call() {
  grpc::ClientContext context;
  grpc::ByteBuffer reply;
  grpc::Status status;
  const auto call = stub_.PrepareUnaryCall(&context, method_, EmptyMessage(), &queue_);
  call->StartCall();
  call->Finish(&reply, &status, this);
  void* tag;
  bool ok;
  queue_.Next(&tag, &ok);
  if (!status.ok()) throw std::runtime_error("the empty call failed: " + status.error_message());
}

}  // namespace xrcm::bench
