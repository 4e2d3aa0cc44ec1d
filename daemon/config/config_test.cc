#include "daemon/config/config.h"

#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <gtest/gtest.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <random>

#include "base/escape.h"
#include "verbs_core/address.h"

namespace xrcm::daemon {
namespace {

using namespace std::chrono_literals;

constexpr char kEveryKey[] = R"([node]
name = "n002"  # Grüße
runtime_dir = "run"
[peers]
nodes = "n[001-500],gpu[1-4]"
port = 7000
listen = "{node}-eth"
host = "{node}.cluster"
plaintext = true
[peers.addresses]
gpu1 = "[fd00::1]:4001"
gpu2 = "10.0.0.2"
[tls]
ca = "/ca.pem"
cert = "tls/{node}.pem"
key = "../{node}/key.pem"
[[rail]]
name = "a"
device = "mlx5_1"
port = 2
gid_subnet = "10.1.0.0/16"
sl = 3
traffic_class = 106
pkey = 0x8001
resolve_routes = false
[[rail]]
name = "b"
[timers]
ack_timeout = 18
retry_count = 6
rnr_retry = 5
min_rnr_timer = 4
max_wait_ms = 30_000
rotation_ms = 200
poll_ms = 300
reconnect_ms = 400
[limits]
clients_per_user = 1
domains_per_user = 2
queues_per_domain = 3
qps_per_domain = 4
qps_per_user = 5
waits_per_user = 6
events_per_client = 7
quarantine_per_domain = 8
sockets_per_user = 9
buffer_bytes_per_user = 10
[metrics]
listen = ""
[log]
level = "debug"
)";

Result<Config> Parse(std::string_view text) { return ParseConfig(text, "/etc/x/f.toml", "n7.lab"); }

void ExpectEveryKey(const Config& config) {
  EXPECT_EQ(config.node, (NodeConfig{"n002", "/etc/x/run"}));
  EXPECT_EQ(config.peers.nodes.size(), 504);
  EXPECT_EQ(config.peers.nodes.at("n042").ToString(), "n042.cluster:7000");
  EXPECT_EQ(config.peers.nodes.at("gpu1").ToString(), "[fd00::1]:4001");
  EXPECT_EQ(config.peers.nodes.at("gpu2").ToString(), "10.0.0.2:7000");
  EXPECT_EQ(config.peers.listen.ToString(), "n002-eth:7000");
  EXPECT_TRUE(config.peers.plaintext);
  EXPECT_EQ(config.tls[0], (TlsConfig{"/ca.pem", "/etc/x/tls/n002.pem", "/etc/n002/key.pem"}));
  EXPECT_EQ(config.rails, (std::vector<verbs::RailSpec>{
                              {"a", "mlx5_1", 2, "10.1.0.0/16", 3, 106, 0x8001, false}, {"b"}}));
  EXPECT_EQ(config.timers, (Timers{{18, 6, 5, 4}, 30s, 200ms, 300ms, 400ms}));
  EXPECT_EQ(config.limits, (Limits{1, 2, 3, 4, 5, 6, 7, 8, 9, 10}));
  EXPECT_FALSE(config.metrics.listen);
  EXPECT_EQ(config.log.level, LogLevel::kDebug);
}

TEST(ConfigTest, AnEmptyFileDescribesOneNodeWithOneRail) {
  const Config config = Parse("").value();
  EXPECT_EQ(config.node, (NodeConfig{"n7", "/run/xrcm"}));
  EXPECT_TRUE(config.peers.nodes.empty());
  EXPECT_FALSE(config.peers.plaintext);
  EXPECT_EQ(config.peers.listen.ToString(), "[::]:7473");
  EXPECT_EQ(config.tls[0].key, "/etc/xrcm/tls/n7.key");
  EXPECT_EQ(config.rails, std::vector<verbs::RailSpec>{{"default"}});
  EXPECT_EQ(config.metrics.listen, (Address{"127.0.0.1", 9473}));
  EXPECT_TRUE(CheckMembership(config).ok());
}

TEST(ConfigTest, ReadsEveryKey) { ExpectEveryKey(Parse(kEveryKey).value()); }

TEST(ConfigTest, AByteOrderMarkAndCrlfChangeNothing) {
  ExpectEveryKey(Parse("\xef\xbb\xbf" + absl::StrReplaceAll(kEveryKey, {{"\n", "\r\n"}})).value());
  EXPECT_EQ(Parse("\xef\xbb\xbf[log]\r\n\r\nlevl = 1\r\n").error(),
            Parse("[log]\n\nlevl = 1").error());
}

TEST(ConfigTest, NodesMayBeSeveralOverlappingLists) {
  const Config config = Parse("peers.nodes = ['n[1-7]', 'n[7-9]']").value();
  EXPECT_EQ(config.peers.nodes.size(), 9);
  EXPECT_EQ(config.peers.nodes.at("n9").ToString(), "n9:7473");
  EXPECT_TRUE(CheckMembership(config).ok());
}

TEST(ConfigTest, ANodeOutsideItsClusterIsToldSo) {
  EXPECT_EQ(CheckMembership(Parse("peers.nodes = 'n[1-6]'").value()).error().message,
            "/etc/x/f.toml: peers.nodes: lacks this node, n7; add it there, or give the nodes' "
            "host names in peers.hostnames");
}

TEST(ConfigTest, AHostFindsItselfUnderTheNameThatTheListGivesIt) {
  const std::pair<std::string, std::string> cases[] = {
      {"nodes = 'n[6-8].lab'", "n7.lab"},
      {"nodes = 'n[6-8].lab.example.org'", "n7.lab.example.org"},
      {"nodes = 'n[6-8].mgmt'", "n7.mgmt"},
      {"nodes = 'n7.lab,n7.office'", "n7.lab"},
      {"nodes = 'N[6-8]'", "N7"},
      {"nodes = 'n7.lab,n7'", "n7"},
      {"nodes = 'gpu[1-3]'\nhostnames = 'n[6-8]'", "gpu2"},
      {"nodes = ['b', 'a']\nhostnames = ['N7.lab', 'n8.lab']", "b"},
      {"nodes = '[6-8]'\nhost = 'n{node}'", "7"},
      {"nodes = 'a,b'\naddresses.b = 'n7:99'", "b"}};
  for (const auto& [text, name] : cases) {
    const Config config = Parse("[peers]\nlisten = 'x-{node}'\n" + text).value();
    EXPECT_EQ(config.node.name, name) << text;
    EXPECT_EQ(config.peers.listen.host, "x-" + name);
    EXPECT_TRUE(CheckMembership(config).ok()) << text;
  }
  EXPECT_EQ(Parse("node.name = 'A'\npeers.nodes = 'a.lab'").value().node.name, "a.lab");
}

TEST(ConfigTest, AHostThatCouldBeEitherOfTwoNodesIsNeither) {
  for (const char* text :
       {"nodes = 'n7.a,n7.b'", "nodes = 'a,b'\naddresses = {a='n7', b='n7:9'}"}) {
    EXPECT_FALSE(CheckMembership(Parse(std::string("[peers]\n") + text).value()).ok()) << text;
  }
}

TEST(ConfigTest, ANodeIsDialledByItsHostName) {
  const Config config = Parse("[peers]\nnodes = 'b,a'\nhostnames = 'n[7-8]'").value();
  EXPECT_EQ(config.peers.nodes.at("a").ToString(), "n8:7473");
}

TEST(ConfigTest, AMistakeIsNamedByLineAndKey) {
  const std::pair<std::string, std::string> cases[] = {
      {"[log]\nlevl = 'info'", "2: log.levl: unknown key; this table takes level"},
      {"\n[logs]", "2: logs: unknown key; settings go under one of the tables limits, log,"},
      {"[log]\n\"a\\u001b\" = 1", "2: log.a\\x1b: unknown key"},
      {"[log]\nlevel = 'loud'", "2: log.level: expected \"debug\""},
      {"[log]\nlevel = info", "2: Error while parsing"},
      {"[log]\nlevel = 'info'\nlevel = 'info'", "3: Error while parsing"},
      {"[[log]]", "1: log: expected one table, [log], found an array"},
      {"[rail]", "1: rail: expected [[rail]] with double brackets, found a table"},
      {"[node]\nname = '../x'", "2: node.name: \"../x\" is not a node name"},
      {"[node]\nruntime_dir = '/" + std::string(93, 'x') + "'", "2: node.runtime_dir: longer"},
      {"[peers]\nport = '1'", "2: peers.port: expected an integer from 1 to 65535, found the str"},
      {"[peers]\nport = 65536", "2: peers.port: expected an integer from 1 to 65535, found 65536"},
      {"[peers]\nplaintext = 1", "2: peers.plaintext: expected true or false, found an integer"},
      {"[peers]\nnodes = ['a',\n'n[2-1]']", "3: peers.nodes: the range \"2-1\" runs backwards"},
      {"[peers]\nnodes = 'a,A'", "2: peers.nodes: a and A differ only in case"},
      {"[peers]\nnodes = ['a[1-60000]', 'b[1-60000]']", "2: peers.nodes: the lists name more"},
      {"[peers]\nnodes = 'a,b'\nhost = 'a'", "3: peers.host: lacks {node}"},
      {"[peers]\nnodes = 'a,b'\nhostnames = 'x'", "3: peers.hostnames: has 1 names, but peers.no"},
      {"[peers]\nnodes = 'a,b'\nhostnames = 'x,x'", "3: peers.hostnames: x is given for two"},
      {"[peers]\nnodes = 'a,a'\nhostnames = 'x,y'", "3: peers.hostnames: needs each node once"},
      {"[peers]\nnodes = 'a,b'\nhostnames = 'B.x,y'", "3: peers.hostnames: B.x is given for a, "},
      {"[peers]\nnodes = 'a'\naddresses = {A='x', a='y'}", "3: peers.addresses.a: another key"},
      {"[peers]\nhost = '{node}:1'", "2: peers.host: \"node:1\" is not a host"},
      {"[peers]\nlisten = '7473'", "2: peers.listen: \"7473\" is not a host"},
      {"[peers]\nlisten = ':7473'", "2: peers.listen: \":7473\" has no host"},
      {"[peers]\nlisten = 'fd00::1:7473'", "2: peers.listen: \"fd00::1:7473\" has several colons"},
      {"[peers]\nlisten = 'unix:/run/x'", "2: peers.listen: \"/run/x\" is not a port"},
      {"[peers.addresses]\nb = 'b'", "2: peers.addresses.b: no such node in peers.nodes"},
      {"[metrics]\nlisten = '10.0.0.256:1'", "2: metrics.listen: \"10.0.0.256\" is not a host"},
      {"[tls]\nkey = '/{name}.key'", "2: tls.key: \"/{name}.key\" has braces"},
      {"[tls]\nkey = \"/a\\u0000b\"", "2: tls.key: \"/a\\x00b\" is not a path"},
      {"[[rail]]\n[[rail]]", "2: rail.name: an earlier rail is called \"default\" too"},
      {"[[rail]]\ndevice = 'mlx5_0:1'", "2: rail.device: \"mlx5_0:1\" is not a device's name"},
      {"[[rail]]\ngid_subnet = '10.0.0.0'", "2: rail.gid_subnet: expected a subnet"},
      {"[[rail]]\nsl = 16", "2: rail.sl: expected an integer from 0 to 15"},
      {"[[rail]]\npkey = 0x8000", "2: rail.pkey: 0x8000"},
      {"[timers]\npoll_ms = 0.5", "2: timers.poll_ms: expected an integer"},
      {"[limits]\nqps_per_user = -1", "2: limits.qps_per_user: expected an integer from 1"}};
  for (const auto& [text, start] : cases) {
    const Result<Config> config = Parse(text);
    ASSERT_EQ(config.code(), EINVAL) << text;
    const std::string& message = config.error().message;
    EXPECT_TRUE(message.starts_with("/etc/x/f.toml:" + start)) << message;
    EXPECT_EQ(message.find('\n'), message.npos) << message;
  }
}

TEST(ConfigTest, TextWithoutItsQuotesGetsAHint) {
  for (const std::string value : {"n[1-2]", "gpu1", "fast", "10.0.0.0/16", "“n1”"}) {
    const std::string message = Parse("peers.nodes = " + value).error().message;
    EXPECT_TRUE(message.ends_with("text goes in straight \"double quotes\"")) << message;
  }
}

TEST(ConfigTest, ListsAllMistakesInTheOrderOfTheFile) {
  const std::vector<std::string> lines =
      absl::StrSplit(Parse("[log]\nz = 1\n[node]\nname = 5\na = 1").error().message, '\n');
  ASSERT_EQ(lines.size(), 3);
  EXPECT_TRUE(lines[0].starts_with("/etc/x/f.toml:2: log.z:"));
  EXPECT_TRUE(lines[1].starts_with("/etc/x/f.toml:4: node.name:"));
  EXPECT_TRUE(lines[2].starts_with("/etc/x/f.toml:5: node.a:"));
}

TEST(ConfigTest, LoadsANamedFileOrSaysWhyNot) {
  const std::string path = testing::TempDir() + "/xrcmd.toml";
  EXPECT_EQ(LoadConfig(path).error(), (Error{ENOENT, path + ": No such file or directory"}));
  EXPECT_EQ(LoadConfig(testing::TempDir()).code(), EISDIR);
  EXPECT_EQ(LoadConfig("/dev/zero").code(), EFBIG);
  std::ofstream(path) << "node.name = 'n1'";
  EXPECT_EQ(LoadConfig(path).value().node.name, "n1");
  std::remove(path.c_str());
}

// A few pieces of addresses, right and wrong, in any order.
std::string RandomAddress(std::mt19937& random) {
  const std::vector<std::string> pieces = {"10.0.0.1", "fd00::1", "n1", "[", "]",    ":",
                                           ":",        "/",       "/",  "0", "8",    "33",
                                           "129",      "65536",   "-",  " ", {'\0'}, "\x1b"};
  std::string text;
  for (int count = random() % 6; count > 0; --count) text += pieces[random() % pieces.size()];
  return text;
}

TEST(ConfigTest, ARandomAddressIsRefusedOrReadsBackTheSame) {
  std::mt19937 random(3);
  int accepted = 0;
  for (int round = 0; round < 20000; ++round) {
    const std::string text = RandomAddress(random);
    const Result<Address> address = ParseAddress(text, 7);
    if (!address.ok()) {
      ASSERT_EQ(Printable(address.error().message), address.error().message);
      continue;
    }
    ++accepted;
    ASSERT_EQ(address->host.find_first_of(std::string("[]/ \x1b\0", 6)), text.npos) << Quote(text);
    ASSERT_EQ(ParseAddress(address->ToString(), 9).value(), *address) << Quote(text);
  }
  EXPECT_GT(accepted, 500);
}

TEST(ConfigTest, ARandomSubnetIsRefusedOrHoldsItsOwnAddress) {
  std::mt19937 random(4);
  int accepted = 0;
  for (int round = 0; round < 40000; ++round) {
    const std::string text = RandomAddress(random);
    const Result<verbs::Subnet> subnet = verbs::ParseSubnet(text);
    if (!subnet.ok()) continue;
    ++accepted;
    ASSERT_EQ(text.find_first_not_of("0123456789df.:/"), text.npos) << Quote(text);
    ASSERT_TRUE(subnet->bits <= 128 && subnet->Contains(subnet->base)) << Quote(text);
  }
  EXPECT_GT(accepted, 5);
}

// For a longer search: bazel test --test_env=XRCM_FUZZ_ROUNDS=1000000 --test_timeout=3600.
TEST(ConfigTest, ADamagedFileGivesSoundSettingsOrAPrintableError) {
  const char* setting = std::getenv("XRCM_FUZZ_ROUNDS");
  const int rounds = setting != nullptr ? std::atoi(setting) : 1500;
  const std::string sample = absl::StrReplaceAll(kEveryKey, {{"001-500", "001-003"}});
  const std::vector<std::string> pieces = {"[", "]", "\"",     "'",       "\n", "=",  ".",    "-",
                                           ",", ":", "{node}", "\\u001b", "0",  "99", "\xff", "#"};
  std::mt19937 random(5);
  int accepted = 0;
  for (int round = 0; round < rounds; ++round) {
    std::string text = sample;
    for (int edits = 1 + random() % 3; edits > 0; --edits) {
      const size_t at = random() % text.size(), removed = random() % 4;
      const size_t from = random() % sample.size(), length = random() % 12;
      text.replace(at, removed,
                   random() % 3 == 0 ? sample.substr(from, length) : pieces[from % pieces.size()]);
    }
    const Result<Config> config = Parse(text);
    if (!config.ok()) {
      for (const std::string& line :
           std::vector<std::string>(absl::StrSplit(config.error().message, '\n'))) {
        ASSERT_TRUE(line.starts_with("/etc/x/f.toml:") && Printable(line) == line) << Quote(text);
      }
      continue;
    }
    ++accepted;
    ASSERT_FALSE(config->rails.empty()) << Quote(text);
    ASSERT_EQ(ParseAddress(config->peers.listen.ToString(), 1).value(), config->peers.listen);
    for (const auto& [name, address] : config->peers.nodes) {
      ASSERT_EQ(Escape(name + address.ToString()), name + address.ToString()) << Quote(text);
      ASSERT_NE(address.port, 0) << Quote(text);
    }
  }
  EXPECT_GT(accepted, rounds / 100);
}

}  // namespace
}  // namespace xrcm::daemon
