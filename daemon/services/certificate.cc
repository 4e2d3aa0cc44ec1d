#include "daemon/services/certificate.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <cerrno>
#include <cstdio>
#include <memory>
#include <vector>

#include "base/error.h"
#include "base/try.h"

namespace xrcm::daemon {
namespace {

struct OpenSslFree {
  void operator()(BIO* object) const { BIO_free(object); }
  void operator()(X509* object) const { X509_free(object); }
  void operator()(EVP_PKEY* object) const { EVP_PKEY_free(object); }
  void operator()(X509_STORE* object) const { X509_STORE_free(object); }
  void operator()(X509_STORE_CTX* object) const { X509_STORE_CTX_free(object); }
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

}  // namespace

Result<Certificate> LoadCertificate(const TlsConfig& files) {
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
  std::tm expiry{};
  ASN1_TIME_to_tm(X509_get0_notAfter(leaf.get()), &expiry);
  // The clock's range ends in 2262, and "no expiry" is written as the year 9999.
  expiry.tm_year = std::min(expiry.tm_year, 2200 - 1900);
  certificate.expiry = std::chrono::system_clock::from_time_t(timegm(&expiry));
  return certificate;
}

Status CheckCertificate(const Certificate& certificate, const std::string& node) {
  const auto chain = ParseCertificates(certificate.chain);
  const Owned<X509_STORE> trusted(X509_STORE_new());
  for (const auto& each : ParseCertificates(certificate.authority)) {
    X509_STORE_add_cert(trusted.get(), each.get());
  }
  const Owned<STACK_OF(X509)> intermediates(sk_X509_new_null());
  for (const auto& each : chain) sk_X509_push(intermediates.get(), each.get());

  const std::string what = "the certificate " + certificate.path;
  const std::string advice = ". Make a new one with `xrcctl cert issue " + node + "`";
  // Each daemon is both a TLS client and a TLS server, so the certificate must allow both.
  for (const int purpose : {X509_PURPOSE_SSL_SERVER, X509_PURPOSE_SSL_CLIENT}) {
    const Owned<X509_STORE_CTX> check(X509_STORE_CTX_new());
    X509_STORE_CTX_init(check.get(), trusted.get(), chain.front().get(), intermediates.get());
    X509_STORE_CTX_set_purpose(check.get(), purpose);
    if (X509_verify_cert(check.get()) == 1) continue;
    ERR_clear_error();
    return Error{EKEYREJECTED,
                 what + " is not valid under the authority in tls.ca: " +
                     X509_verify_cert_error_string(X509_STORE_CTX_get_error(check.get())) + advice};
  }
  constexpr unsigned kExactName =
      X509_CHECK_FLAG_NO_WILDCARDS | X509_CHECK_FLAG_NEVER_CHECK_SUBJECT;
  if (X509_check_host(chain.front().get(), node.data(), node.size(), kExactName, nullptr) != 1) {
    return Error{EKEYREJECTED, what + " does not name this node, " + node + advice};
  }
  return {};
}

}  // namespace xrcm::daemon
