// A channel against a daemon that misbehaves. The test plays that daemon, frame by frame.
#include "client/lib/rpc/channel.h"

#include <gmock/gmock.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <filesystem>
#include <random>
#include <thread>

namespace xrcm::client {
namespace {

using testing::HasSubstr;
using namespace std::string_literals;

// HTTP/2's frame types and flags.
enum Type : char { kData, kHeaders, kReset = 3, kSettings, kGoAway = 7, kWindowUpdate };
constexpr char kEndStream = 1, kEndHeaders = 4;
constexpr std::chrono::seconds kLong{50};

std::string BigEndian(uint32_t number) {
  const uint32_t bytes = htobe32(number);
  return {reinterpret_cast<const char*>(&bytes), sizeof bytes};
}

std::string Frame(Type type, char flags, StreamId stream, const std::string& payload = "") {
  return BigEndian(payload.size()).substr(1) + char{type} + flags + BigEndian(stream) + payload;
}

// HPACK's literal, for texts shorter than 127 bytes.
std::string Field(const std::string& name, const std::string& value) {
  return "\0"s + static_cast<char>(name.size()) + name + static_cast<char>(value.size()) + value;
}

std::string Head(StreamId stream) {
  return Frame(kHeaders, kEndHeaders, stream, Field(":status", "200"));
}

std::string Message(StreamId stream, const std::string& text) {
  return Frame(kData, 0, stream, "\0"s + BigEndian(text.size()) + text);
}

std::string Trailers(StreamId stream, const std::string& code, const std::string& more = "") {
  return Frame(kHeaders, kEndHeaders | kEndStream, stream, Field("grpc-status", code) + more);
}

std::string Answer(StreamId stream, const std::string& text) {
  return Head(stream) + Message(stream, text) + Trailers(stream, "0");
}

struct Outcome {
  std::vector<std::string> replies;
  Status status;
  std::atomic<bool> ended = false;
};

class ChannelTest : public testing::Test {
 protected:
  struct Request {
    StreamId stream;
    std::string text;
  };

  void SetUp() override {
    sockaddr_un address{.sun_family = AF_UNIX};
    path_.copy(address.sun_path, sizeof address.sun_path - 1);
    ASSERT_EQ(bind(listener_.get(), reinterpret_cast<sockaddr*>(&address), sizeof address), 0);
    ASSERT_EQ(listen(listener_.get(), 8), 0);
    ASSERT_TRUE(loop_.Start().ok());
    ASSERT_TRUE(channel_.Start().ok());
  }
  void TearDown() override { std::filesystem::remove(path_); }

  // Its request is `text`, followed by " again" in a repeat.
  std::shared_ptr<Outcome> Call(const std::string& text, Rpc::Shape shape = Rpc::Shape::kUnary,
                                Clock::duration timeout = kLong) {
    auto outcome = std::make_shared<Outcome>();
    channel_.Send({
        .method = "/test/Method",
        .shape = shape,
        .deadline = shape == Rpc::Shape::kStreamOfReplies ? kNever : Clock::now() + timeout,
        .request = [text](bool repeated) { return repeated ? text + " again" : text; },
        .on_message =
            [outcome](std::string_view reply) {
              return outcome->replies.emplace_back(reply) != "undecodable";
            },
        .on_end =
            [outcome](Status status) {
              outcome->status = std::move(status);
              outcome->ended = true;
            },
    });
    return outcome;
  }

  // Gives the call's errno.
  int Await(const std::shared_ptr<Outcome>& call) {
    EXPECT_TRUE(channel_.Wait(Clock::now() + kLong, [&] { return call->ended.load(); }));
    return call->status.code();
  }

  // The daemon's side.
  void Accept() {
    client_.Reset(accept(listener_.get(), nullptr, nullptr));
    EXPECT_THAT(Read(24), testing::StartsWith("PRI * HTTP/2.0"));
    Write(Frame(kSettings, 0, 0));
  }
  void Write(const std::string& bytes) {
    send(client_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  }
  std::string Read(size_t length) {
    std::string bytes(length, '\0');
    if (length != 0 && recv(client_.get(), bytes.data(), length, MSG_WAITALL) != ssize_t(length)) {
      throw std::runtime_error("the channel has closed its socket");
    }
    return bytes;
  }
  // Skips the frames of other types.
  Request ReadFrame(Type wanted) {
    for (;;) {
      const std::string header = Read(9);
      const auto byte = [&](int at) { return static_cast<uint8_t>(header[at]); };
      std::string payload = Read(byte(0) << 16 | byte(1) << 8 | byte(2));
      if (header[3] == wanted) return {byte(7) << 8 | byte(8), std::move(payload)};
    }
  }
  // For a request that fits in one frame.
  Request ReadRequest() {
    Request request = ReadFrame(kData);
    request.text.erase(0, 5);
    return request;
  }

  // It must come again, on a new connection.
  void ExpectRepeat(const std::shared_ptr<Outcome>& call) {
    Accept();
    const Request repeat = ReadRequest();
    EXPECT_EQ(repeat.text, "ask again");
    Write(Answer(repeat.stream, "answer"));
    EXPECT_EQ(Await(call), 0);
    EXPECT_THAT(call->replies, testing::ElementsAre("answer"));
  }

  // Short enough for a socket, which the test's own directory is not.
  const std::string path_ = "/tmp/xrcm-channel-test." + std::to_string(std::random_device()());
  Fd listener_{socket(AF_UNIX, SOCK_STREAM, 0)};
  Fd client_;
  EventLoop loop_;
  Channel channel_{path_, loop_};
};

TEST_F(ChannelTest, AnAnswerArrivesWhileNobodyWaits) {
  const auto call = Call("ask");
  Accept();
  Write(Answer(ReadRequest().stream, "answer"));
  while (!call->ended) std::this_thread::yield();
  EXPECT_EQ(call->status.code(), 0);
  EXPECT_THAT(call->replies, testing::ElementsAre("answer"));
}

TEST_F(ChannelTest, ARefusalCarriesTheDaemonsErrnoAndNoControlCharacter) {
  const auto call = Call("ask");
  Accept();
  const StreamId stream = ReadRequest().stream;
  Write(Head(stream) +
        Trailers(stream, "8", Field("xrcm-errno", "122") + Field("grpc-message", "too%0Amany")));
  ASSERT_EQ(Await(call), EDQUOT);
  EXPECT_EQ(call->status.error().message, "too\\nmany");
}

TEST_F(ChannelTest, ADaemonThatNeverAcceptsCostsACallItsDeadline) {
  const auto call = Call("ask", Rpc::Shape::kUnary, Milliseconds(20));
  ASSERT_EQ(Await(call), ETIMEDOUT);
  EXPECT_THAT(call->status.error().message, HasSubstr("did not answer in time"));
}

TEST_F(ChannelTest, AStallInTheMiddleOfAMessageCancelsThatCallAndNoOther) {
  const auto patient = Call("patient");
  Accept();
  const StreamId other = ReadRequest().stream;
  const auto call = Call("ask", Rpc::Shape::kUnaryOnReusedStream, Milliseconds(50));
  const StreamId stream = ReadRequest().stream;
  Write(Head(stream) + Frame(kData, 0, stream, "\0\0\0\0\7half"s));
  EXPECT_EQ(Await(call), ETIMEDOUT);
  EXPECT_EQ(ReadFrame(kReset).stream, stream);
  Write(Frame(kData, 0, stream, "way") + Answer(other, "answer"));
  EXPECT_EQ(Await(patient), 0);
  EXPECT_THAT(call->replies, testing::IsEmpty());
}

TEST_F(ChannelTest, AfterGoAwayACallGoesToTheNextDaemon) {
  const auto call = Call("ask");
  Accept();
  Write(Frame(kGoAway, 0, 0, BigEndian(ReadRequest().stream) + BigEndian(0)));
  const Fd still_open = std::move(client_);
  ExpectRepeat(call);
}

TEST_F(ChannelTest, AnAnswerBeforeGoAwayCounts) {
  const auto call = Call("ask");
  Accept();
  const StreamId stream = ReadRequest().stream;
  Write(Answer(stream, "answer") + Frame(kGoAway, 0, 0, BigEndian(stream) + BigEndian(0)));
  client_.Reset();
  EXPECT_EQ(Await(call), 0);
}

TEST_F(ChannelTest, ACloseAfterAnyByteOfAnAnswerRepeatsTheCall) {
  for (size_t length = 0; length < Answer(1, "wrong").size(); ++length) {
    SCOPED_TRACE(length);
    const auto call = Call("ask");
    if (!client_) Accept();
    Write(Answer(ReadRequest().stream, "wrong").substr(0, length));
    client_.Reset();
    ExpectRepeat(call);
  }
}

TEST_F(ChannelTest, AResetOrUnavailableRepeatsTheCallOnTheSameConnection) {
  const auto call = Call("ask");
  Accept();
  Write(Frame(kReset, 0, ReadRequest().stream, BigEndian(7)));
  StreamId stream = ReadRequest().stream;
  Write(Head(stream) + Trailers(stream, "14"));
  Write(Answer(ReadRequest().stream, "answer"));
  EXPECT_EQ(Await(call), 0);
}

TEST_F(ChannelTest, ADaemonThatStaysAwayIsNamedAtTheDeadline) {
  listener_.Reset();
  const auto streamed = Call("attach", Rpc::Shape::kStreamOfReplies);
  // The first calls may find the old connection, and end before they have seen that it is gone.
  for (std::string sentence; sentence.find("is not running") == std::string::npos;) {
    const auto call = Call("ask", Rpc::Shape::kUnary, Milliseconds(20));
    ASSERT_EQ(Await(call), ETIMEDOUT);
    sentence = call->status.error().message;
  }
  EXPECT_FALSE(streamed->ended);
}

TEST_F(ChannelTest, SuccessWithoutOneWholeReadableMessageIsEproto) {
  for (const std::string& body :
       {""s, "\0\0\0\0\7half"s, "\1\0\0\0\1x"s, "\0\0\0\0\13undecodable"s}) {
    const auto call = Call("ask");
    if (!client_) Accept();
    const StreamId stream = ReadRequest().stream;
    Write(Head(stream) + Frame(kData, 0, stream, body) + Trailers(stream, "0"));
    EXPECT_EQ(Await(call), EPROTO) << body;
  }
}

TEST_F(ChannelTest, AStreamOfRepliesEndsAtOneThatCannotBeDecoded) {
  const auto call = Call("attach", Rpc::Shape::kStreamOfReplies);
  Accept();
  const StreamId stream = ReadRequest().stream;
  Write(Head(stream) + Message(stream, "one") + Message(stream, "undecodable") +
        Message(stream, "three"));
  EXPECT_EQ(Await(call), EPROTO);
  EXPECT_THAT(call->replies, testing::ElementsAre("one", "undecodable"));
}

TEST_F(ChannelTest, ASeriesKeepsItsStreamUntilTheDaemonEndsIt) {
  const auto first = Call("first", Rpc::Shape::kUnaryOnReusedStream);
  Accept();
  const StreamId stream = ReadRequest().stream;
  Write(Head(stream) + Message(stream, "one"));
  EXPECT_EQ(Await(first), 0);
  const auto second = Call("second", Rpc::Shape::kUnaryOnReusedStream);
  EXPECT_EQ(ReadRequest().stream, stream);
  Write(Trailers(stream, "5", Field("xrcm-errno", "2")));
  EXPECT_EQ(Await(second), ENOENT);
  Call("third", Rpc::Shape::kUnaryOnReusedStream);
  EXPECT_NE(ReadRequest().stream, stream);
}

TEST_F(ChannelTest, ARequestLargerThanTheSocketGoesOutAsTheDaemonReads) {
  constexpr size_t kBytes = 2 << 20;
  const auto call = Call(std::string(kBytes, 'x'));
  std::jthread waiter([&] { EXPECT_EQ(Await(call), 0); });
  Accept();
  Write(Frame(kWindowUpdate, 0, 0, BigEndian(kBytes)) +
        Frame(kWindowUpdate, 0, 1, BigEndian(kBytes)));
  for (size_t read = 0; read < 5 + kBytes;) read += ReadFrame(kData).text.size();
  Write(Answer(1, "answer"));
}

TEST_F(ChannelTest, EachOfManyWaitingThreadsGetsItsOwnAnswers) {
  constexpr int kThreads = 6, kCalls = 200;
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([this, thread] {
      for (int number = 0; number < kCalls; ++number) {
        const std::string text = std::to_string(thread * kCalls + number);
        const auto call = Call(text);
        ASSERT_EQ(Await(call), 0);
        ASSERT_THAT(call->replies, testing::ElementsAre(text));
      }
    });
  }
  Accept();
  for (int served = 0; served < kThreads * kCalls; ++served) {
    const Request request = ReadRequest();
    Write(Answer(request.stream, request.text));
  }
}

// nghttp2 parses the frames, but any of its callbacks may then come in an order that is new to us.
TEST(GrpcSocketTest, AStreamEndsAtMostOnceWhateverTheDaemonSends) {
  const std::string good = Frame(kSettings, 0, 0) + Head(1) + Head(3) + Message(3, "event") +
                           Message(1, "answer") + Trailers(1, "0") + Message(3, "event") +
                           Trailers(3, "9", Field("xrcm-errno", "116"));
  int ends = 0, failures = 0;
  for (unsigned seed = 0; seed < 5000; ++seed) {
    std::mt19937 random(seed);
    std::string bytes = good;
    for (unsigned changes = 1 + random() % 3; changes > 0; --changes) {
      const size_t at = random() % bytes.size();
      if (random() % 4 == 0) bytes.insert(at, good, random() % good.size(), random() % 30);
      bytes[at] = static_cast<char>(random() % 2 == 0 ? random() : random() % 10);
    }
    int pair[2];
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair), 0);
    const Fd daemon(pair[1]);
    GrpcSocket socket((Fd(pair[0])));
    std::map<StreamId, bool> ended;
    for (const bool last : {true, false}) {
      const StreamId stream = socket.Open("/test/Method", kNever);
      socket.Send(stream, "ask", last);
      ended[stream] = false;
    }
    socket.Write();
    bool open = true;
    for (std::string_view left = bytes; open && !left.empty();) {
      const ssize_t sent = write(daemon.get(), left.data(), std::min(left.size(), random() % 60));
      left.remove_prefix(sent);
      std::vector<StreamEvent> events;
      open = socket.Read(events);
      for (const StreamEvent& event : events) {
        ASSERT_FALSE(std::exchange(ended.at(event.stream), event.end.has_value()))
            << "seed " << seed;
        ends += event.end ? 1 : 0;
      }
    }
    failures += open ? 0 : 1;
  }
  EXPECT_GT(std::min(ends, failures), 500);
}

}  // namespace
}  // namespace xrcm::client
