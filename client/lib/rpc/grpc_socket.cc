#include "client/lib/rpc/grpc_socket.h"

#include <nghttp2/nghttp2.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <utility>

#include "proto/constants.h"

namespace xrcm::client {
namespace {

// Most answers fit whole, and so need no round trip for more credit.
constexpr int32_t kWindowBytes = 1 << 20;
constexpr size_t kBytesPerSystemCall = 32 << 10;
constexpr char kNoMemory[] = "could not be served, as this process is out of memory";

nghttp2_nv Header(std::string_view name, std::string_view value) {
  const auto bytes = [](std::string_view text) {
    return reinterpret_cast<uint8_t*>(const_cast<char*>(text.data()));
  };
  return {bytes(name), bytes(value), name.size(), value.size(), NGHTTP2_NV_FLAG_NONE};
}

std::string_view AsText(const uint8_t* bytes, size_t length) {
  return {reinterpret_cast<const char*>(bytes), length};
}

// The value of grpc-timeout, which has at most eight digits and a unit.
std::string FormatTimeout(Deadline deadline) {
  const int milliseconds = std::max(MillisecondsUntil(deadline), 1);
  if (milliseconds < 100'000'000) return std::to_string(milliseconds) + "m";
  const auto hours = std::chrono::ceil<std::chrono::hours>(deadline - Clock::now());
  return std::to_string(hours.count()) + "H";
}

}  // namespace

struct GrpcSocket::Callbacks {
  // No exception may pass through nghttp2.
  template <typename Body>
  static int Run(void* user_data, const Body& body) {
    GrpcSocket& self = *static_cast<GrpcSocket*>(user_data);
    try {
      body(self);
    } catch (const std::bad_alloc&) {
      self.Fail(kNoMemory);
    }
    return self.failure_ == nullptr ? 0 : NGHTTP2_ERR_CALLBACK_FAILURE;
  }

  static int OnHeader(nghttp2_session*, const nghttp2_frame* frame, const uint8_t* name,
                      size_t name_length, const uint8_t* value, size_t value_length, uint8_t,
                      void* user_data) {
    return Run(user_data, [&](GrpcSocket& self) {
      if (Stream* stream = self.Find(frame->hd.stream_id)) {
        stream->status.Read(AsText(name, name_length), AsText(value, value_length));
      }
    });
  }

  static int OnData(nghttp2_session*, uint8_t, StreamId id, const uint8_t* data, size_t length,
                    void* user_data) {
    return Run(user_data, [&](GrpcSocket& self) {
      Stream* stream = self.Find(id);
      if (stream == nullptr) return;
      std::vector<std::string> messages;
      const bool readable = stream->reader.Feed(AsText(data, length), messages);
      for (std::string& message : messages) self.events_.push_back({id, std::move(message)});
      if (readable) return;
      stream->status.garbled = true;
      self.EndStream(id);
      self.Reset(id);
    });
  }

  static int OnFrame(nghttp2_session* session, const nghttp2_frame* frame, void* user_data) {
    return Run(user_data, [&](GrpcSocket& self) {
      const nghttp2_frame_hd& header = frame->hd;
      // The daemon sends GOAWAY only when it stops. Every call is safe to repeat, so the connection
      // is dropped now, and all are tried again.
      if (header.type == NGHTTP2_GOAWAY) return self.Fail("is shutting down");
      const bool ends = (header.type == NGHTTP2_HEADERS || header.type == NGHTTP2_DATA) &&
                        (header.flags & NGHTTP2_FLAG_END_STREAM) != 0;
      Stream* stream = ends ? self.Find(header.stream_id) : nullptr;
      if (stream == nullptr) return;
      stream->status.garbled =
          stream->status.code == CallStatus::kOk && !stream->reader.between_messages();
      self.EndStream(header.stream_id);
      if (nghttp2_session_get_stream_local_close(session, header.stream_id) == 0) {
        self.Reset(header.stream_id);
      }
    });
  }

  // A stream that is still known here was reset, and has no status.
  static int OnStreamClose(nghttp2_session*, StreamId id, uint32_t error, void* user_data) {
    return Run(user_data, [&](GrpcSocket& self) {
      Stream* stream = self.Find(id);
      if (stream == nullptr) return;
      stream->status = {.message = std::string("HTTP/2 error ") + nghttp2_http2_strerror(error)};
      self.EndStream(id);
    });
  }

  static ssize_t TakeBytesToSend(nghttp2_session*, StreamId id, uint8_t* out, size_t room,
                                 uint32_t* flags, nghttp2_data_source*, void* user_data) {
    Stream* stream = static_cast<GrpcSocket*>(user_data)->Find(id);
    if (stream == nullptr || stream->unsent.empty()) return NGHTTP2_ERR_DEFERRED;
    const size_t taken = stream->unsent.copy(reinterpret_cast<char*>(out), room, stream->sent);
    stream->sent += taken;
    if (stream->sent == stream->unsent.size()) {
      std::string().swap(stream->unsent);
      stream->sent = 0;
      if (stream->last_is_queued) *flags |= NGHTTP2_DATA_FLAG_EOF;
    }
    return static_cast<ssize_t>(taken);
  }

  static int NewSession(nghttp2_session** session, GrpcSocket* owner) {
    nghttp2_session_callbacks* table = nullptr;
    if (const int error = nghttp2_session_callbacks_new(&table)) return error;
    nghttp2_session_callbacks_set_on_header_callback(table, OnHeader);
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(table, OnData);
    nghttp2_session_callbacks_set_on_frame_recv_callback(table, OnFrame);
    nghttp2_session_callbacks_set_on_stream_close_callback(table, OnStreamClose);
    // After a failure nghttp2 leaves a dangling pointer in its first argument.
    nghttp2_session* made = nullptr;
    const int error = nghttp2_session_client_new(&made, table, owner);
    nghttp2_session_callbacks_del(table);
    if (error == 0) *session = made;
    return error;
  }
};

template <typename Step>
void GrpcSocket::Guard(const Step& step) noexcept {
  if (failure_ != nullptr) return;
  try {
    const ssize_t result = step();
    if (result < 0) Fail(result == NGHTTP2_ERR_NOMEM ? kNoMemory : "broke the rules of HTTP/2");
  } catch (const std::bad_alloc&) {
    Fail(kNoMemory);
  }
}

GrpcSocket::GrpcSocket(Fd socket) : socket_(std::move(socket)) {
  Guard([this] { return Callbacks::NewSession(&session_, this); });
  const nghttp2_settings_entry settings[] = {{NGHTTP2_SETTINGS_ENABLE_PUSH, 0},
                                             {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, kWindowBytes}};
  Guard([&] { return nghttp2_submit_settings(session_, 0, settings, std::size(settings)); });
  Guard([this] { return nghttp2_session_set_local_window_size(session_, 0, 0, kWindowBytes); });
}

GrpcSocket::~GrpcSocket() { nghttp2_session_del(session_); }

StreamId GrpcSocket::Open(const char* method, Deadline deadline) noexcept {
  StreamId id = 0;
  Guard([&] {
    const std::string timeout = deadline == kNever ? "" : FormatTimeout(deadline);
    const nghttp2_nv headers[] = {
        Header(":method", "POST"),       Header(":scheme", "http"),
        Header(":path", method),         Header(":authority", "xrcmd"),
        Header("te", "trailers"),        Header("content-type", "application/grpc"),
        Header("grpc-timeout", timeout),
    };
    const nghttp2_data_provider body{.read_callback = Callbacks::TakeBytesToSend};
    id = nghttp2_submit_request(session_, nullptr, headers,
                                std::size(headers) - (timeout.empty() ? 1 : 0), &body, nullptr);
    if (id > 0) streams_.try_emplace(id);
    return id;
  });
  return failure_ == nullptr ? id : 0;
}

void GrpcSocket::Send(StreamId id, std::string_view message, bool last) noexcept {
  Guard([&] {
    Stream* stream = Find(id);
    // Its end is among the events that have been read.
    if (stream == nullptr) return 0;
    AppendFramed(message, stream->unsent);
    stream->last_is_queued = last;
    const int result = nghttp2_session_resume_data(session_, id);
    // That only says that the stream was not waiting for data.
    return result == NGHTTP2_ERR_INVALID_ARGUMENT ? 0 : result;
  });
}

void GrpcSocket::Cancel(StreamId id) noexcept {
  if (streams_.erase(id) != 0) Reset(id);
}

void GrpcSocket::Reset(StreamId id) noexcept {
  Guard([&] { return nghttp2_submit_rst_stream(session_, 0, id, NGHTTP2_CANCEL); });
}

void GrpcSocket::Write() noexcept {
  Guard([this]() -> ssize_t {
    for (;;) {
      // nghttp2 gives one frame at a time, and a call has several.
      while (unwritten_.size() < kBytesPerSystemCall) {
        const uint8_t* frame = nullptr;
        const ssize_t length = nghttp2_session_mem_send(session_, &frame);
        if (length < 0) return length;
        if (length == 0) break;
        unwritten_.append(AsText(frame, length));
      }
      if (unwritten_.empty()) return 0;
      const ssize_t sent = send(socket_.get(), unwritten_.data(), unwritten_.size(), MSG_NOSIGNAL);
      if (sent < 0 && errno == EAGAIN) return 0;
      // A daemon that has closed may have answered first, so Read finds the end of its bytes.
      if (sent < 0 && errno != EPIPE && errno != ECONNRESET) Fail("could not be written to");
      if (sent < 0) {
        unwritten_.clear();
        return 0;
      }
      unwritten_.erase(0, sent);
    }
  });
  // nghttp2 can end a session or a stream while sending, and report no error. The socket might then
  // never become readable, so failing it wakes the reader.
  if (failure_ == nullptr && (nghttp2_session_want_read(session_) == 0 || !events_.empty())) {
    Fail("could not be spoken to in HTTP/2");
  }
}

bool GrpcSocket::Read(std::vector<StreamEvent>& events) noexcept {
  Guard([this]() -> ssize_t {
    uint8_t bytes[kBytesPerSystemCall / 2];
    const ssize_t length = recv(socket_.get(), bytes, sizeof bytes, 0);
    if (length > 0) return nghttp2_session_mem_recv(session_, bytes, length);
    if (length == 0 || errno != EAGAIN) Fail("closed the connection");
    return 0;
  });
  events = std::exchange(events_, {});
  // Acknowledgements and credit.
  Write();
  return failure_ == nullptr;
}

void GrpcSocket::Fail(const char* why) noexcept {
  if (failure_ != nullptr) return;
  failure_ = why;
  unwritten_.clear();
  // This wakes whoever waits to read.
  shutdown(socket_.get(), SHUT_RDWR);
}

GrpcSocket::Stream* GrpcSocket::Find(StreamId id) {
  const auto found = streams_.find(id);
  return found == streams_.end() ? nullptr : &found->second;
}

void GrpcSocket::EndStream(StreamId id) {
  events_.push_back({.stream = id, .end = std::move(streams_.extract(id).mapped().status)});
}

}  // namespace xrcm::client
