#include "daemon/services/certificate.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <vector>

#include "base/error.h"
#include "base/escape.h"
#include "base/try.h"

namespace xrcm::daemon {
namespace {

struct OpenSslFree {
  void operator()(BIO* object) const { BIO_free(object); }
  void operator()(X509* object) const { X509_free(object); }
  void operator()(EVP_PKEY* object) const { EVP_PKEY_free(object); }
  void operator()(X509_STORE* object) const { X509_STORE_free(object); }
  void operator()(X509_STORE_CTX* object) const { X509_STORE_CTX_free(object); }
  void operator()(GENERAL_NAMES* object) const { GENERAL_NAMES_free(object); }
  void operator()(SSL_CTX* object) const { SSL_CTX_free(object); }
  void operator()(STACK_OF(X509) * object) const { sk_X509_free(object); }
};
template <typename T>
using Owned = std::unique_ptr<T, OpenSslFree>;

Result<Owned<BIO>> OpenPem(const char* key, const std::string& path) {
  FILE* file = std::fopen(path.c_str(), "re");
  if (!file) {
    return SystemError(errno, std::string("read ") + path + " (tls." + key + ")",
                       "`xrcctl cert init` and `xrcctl cert issue` make the files, and the "
                       "daemon's user must be able to read them");
  }
  return Owned<BIO>(BIO_new_fp(file, BIO_CLOSE));
}

std::vector<Owned<X509>> ReadCertificates(BIO* source) {
  std::vector<Owned<X509>> certificates;
  while (X509* next = PEM_read_bio_X509(source, nullptr, nullptr, nullptr)) {
    certificates.emplace_back(next);
  }
  ERR_clear_error();  // The end of the file is an error to OpenSSL.
  return certificates;
}

std::vector<Owned<X509>> ParseCertificates(const std::string& pem) {
  return ReadCertificates(Owned<BIO>(BIO_new_mem_buf(pem.data(), pem.size())).get());
}

std::string TextOf(BIO* memory) {
  char* data = nullptr;
  const long size = BIO_get_mem_data(memory, &data);
  return {data, data + size};
}

Result<std::string> LoadCertificates(const char* key, const std::string& path) {
  XRCM_ASSIGN_OR_RETURN(const Owned<BIO> file, OpenPem(key, path));
  const Owned<BIO> pem(BIO_new(BIO_s_mem()));
  for (const auto& each : ReadCertificates(file.get())) PEM_write_bio_X509(pem.get(), each.get());
  if (std::string text = TextOf(pem.get()); !text.empty()) return text;
  return Error{EINVAL, path + " (tls." + key + ") holds no PEM certificate"};
}

std::vector<std::string> DnsNamesOf(const X509* certificate) {
  const Owned<GENERAL_NAMES> all(static_cast<GENERAL_NAMES*>(
      X509_get_ext_d2i(certificate, NID_subject_alt_name, nullptr, nullptr)));
  std::vector<std::string> names;
  for (int i = 0; i < sk_GENERAL_NAME_num(all.get()); ++i) {
    const GENERAL_NAME& name = *sk_GENERAL_NAME_value(all.get(), i);
    if (name.type != GEN_DNS) continue;
    names.emplace_back(reinterpret_cast<const char*>(ASN1_STRING_get0_data(name.d.dNSName)),
                       ASN1_STRING_length(name.d.dNSName));
  }
  return names;
}

std::string SubjectOf(const X509* certificate) {
  const Owned<BIO> text(BIO_new(BIO_s_mem()));
  X509_NAME_print_ex(text.get(), X509_get_subject_name(certificate), 0, XN_FLAG_RFC2253);
  return Quote(TextOf(text.get()));
}

std::time_t EndOf(const X509* certificate) {
  std::tm end{};
  ASN1_TIME_to_tm(X509_get0_notAfter(certificate), &end);
  // The clock's range ends in 2262, and "no expiry" is written as the year 9999.
  end.tm_year = std::min(end.tm_year, 2200 - 1900);
  return timegm(&end);
}

// What a handshake at some time would make of the node's certificate.
struct Verification {
  std::string failure;  // Empty if it would be accepted.
  // Of the chain, as far as it could be built.
  std::time_t earliest_end = 0;
  std::string expiring_authority;
};

Verification VerifyAt(const Certificate& certificate, int purpose, std::time_t time) {
  const auto chain = ParseCertificates(certificate.chain);
  const Owned<X509_STORE> trusted(X509_STORE_new());
  for (const auto& each : ParseCertificates(certificate.authority)) {
    X509_STORE_add_cert(trusted.get(), each.get());
  }
  const Owned<STACK_OF(X509)> intermediates(sk_X509_new_null());
  for (const auto& each : chain) sk_X509_push(intermediates.get(), each.get());
  const Owned<X509_STORE_CTX> check(X509_STORE_CTX_new());
  X509_STORE_CTX_init(check.get(), trusted.get(), chain.front().get(), intermediates.get());
  X509_STORE_CTX_set_purpose(check.get(), purpose);
  X509_STORE_CTX_set_time(check.get(), 0, time);
  // gRPC trusts every certificate in tls.ca, whether or not it is a root.
  X509_STORE_CTX_set_flags(check.get(), X509_V_FLAG_PARTIAL_CHAIN);
  // A handshake also refuses keys and digests that are too weak for the system's security level.
  if (const Owned<SSL_CTX> tls{SSL_CTX_new(TLS_method())}) {
    X509_VERIFY_PARAM_set_auth_level(X509_STORE_CTX_get0_param(check.get()),
                                     SSL_CTX_get_security_level(tls.get()));
  }

  Verification result{.earliest_end = EndOf(chain.front().get())};
  if (X509_verify_cert(check.get()) != 1) {
    result.failure = X509_verify_cert_error_string(X509_STORE_CTX_get_error(check.get()));
    const X509* culprit = X509_STORE_CTX_get_current_cert(check.get());
    if (culprit != nullptr && X509_STORE_CTX_get_error_depth(check.get()) > 0) {
      result.failure += " (the authority " + SubjectOf(culprit) + ")";
    }
  }
  ERR_clear_error();
  const STACK_OF(X509)* built = X509_STORE_CTX_get0_chain(check.get());
  for (int i = 1; i < sk_X509_num(built); ++i) {
    const X509* authority = sk_X509_value(built, i);
    if (EndOf(authority) >= result.earliest_end) continue;
    result.earliest_end = EndOf(authority);
    result.expiring_authority = SubjectOf(authority);
  }
  return result;
}

void FindExpiry(Certificate& certificate) {
  Verification last = VerifyAt(certificate, X509_PURPOSE_SSL_SERVER, std::time(nullptr));
  // An authority that was renewed may be in the files twice, and then the later one takes over.
  while (last.failure.empty() && !last.expiring_authority.empty()) {
    Verification next = VerifyAt(certificate, X509_PURPOSE_SSL_SERVER, last.earliest_end + 1);
    if (!next.failure.empty() || next.earliest_end <= last.earliest_end) break;
    last = std::move(next);
  }
  certificate.expiry = std::chrono::system_clock::from_time_t(last.earliest_end);
  certificate.expiring_authority = last.expiring_authority;
}

// If none has a certificate, the first is for the error to name.
const TlsConfig& ChooseFiles(const std::vector<TlsConfig>& choices) {
  const auto present = std::ranges::find_if(
      choices, [](const TlsConfig& files) { return access(files.cert.c_str(), F_OK) == 0; });
  return present != choices.end() ? *present : choices.front();
}

}  // namespace

Result<Certificate> LoadCertificate(const Config& config) {
  const TlsConfig& files = ChooseFiles(config.tls);
  Certificate certificate{.path = files.cert};
  XRCM_ASSIGN_OR_RETURN(certificate.authority, LoadCertificates("ca", files.ca));
  XRCM_ASSIGN_OR_RETURN(certificate.chain, LoadCertificates("cert", files.cert));
  XRCM_ASSIGN_OR_RETURN(const Owned<BIO> key_file, OpenPem("key", files.key));
  char no_passphrase[] = "";
  const Owned<EVP_PKEY> key(
      PEM_read_bio_PrivateKey(key_file.get(), nullptr, nullptr, no_passphrase));
  const Owned<X509> leaf = std::move(ParseCertificates(certificate.chain).front());
  const bool matches = key && X509_check_private_key(leaf.get(), key.get()) == 1;
  ERR_clear_error();
  if (!key) return Error{EINVAL, files.key + " (tls.key) holds no unencrypted PEM key"};
  if (!matches)
    return Error{EINVAL, files.key + " is not the key of the certificate " + files.cert};

  const Owned<BIO> pem(BIO_new(BIO_s_mem()));
  PEM_write_bio_PrivateKey(pem.get(), key.get(), nullptr, nullptr, 0, nullptr, nullptr);
  certificate.key = TextOf(pem.get());
  certificate.dns_names = DnsNamesOf(leaf.get());
  certificate.node_names = CertificateNames(config, certificate.dns_names);
  FindExpiry(certificate);
  return certificate;
}

Status CheckCertificate(const Certificate& certificate, const std::string& node) {
  const std::string what = "the certificate " + certificate.path;
  const std::string advice = ". Make a new one with `xrcctl cert issue " + node + "`";
  // Each daemon is both a TLS client and a TLS server, so the certificate must allow both.
  for (const int purpose : {X509_PURPOSE_SSL_SERVER, X509_PURPOSE_SSL_CLIENT}) {
    const std::string failure = VerifyAt(certificate, purpose, std::time(nullptr)).failure;
    if (failure.empty()) continue;
    return Error{EKEYREJECTED,
                 what + " is not valid under the authority in tls.ca: " + failure + advice};
  }
  if (!certificate.node_names.AnyStandsFor(certificate.dns_names, node)) {
    return Error{EKEYREJECTED, what + " does not name this node, " + node + advice};
  }
  return {};
}

}  // namespace xrcm::daemon
