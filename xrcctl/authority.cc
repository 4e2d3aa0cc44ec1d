#include "xrcctl/authority.h"

#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>

#include "base/escape.h"
#include "base/try.h"

namespace xrcm::ctl {
namespace {

namespace fs = std::filesystem;

template <typename T, auto Free>
using Owned = std::unique_ptr<T, std::integral_constant<decltype(Free), Free>>;
using Bio = Owned<BIO, BIO_free>;
using Certificate = Owned<X509, X509_free>;
using Key = Owned<EVP_PKEY, EVP_PKEY_free>;
using Extensions = std::vector<std::pair<int, std::string>>;

struct Identity {
  Certificate certificate;
  Key key;
};

Error CryptoError(const std::string& what) {
  const char* reason = ERR_reason_error_string(ERR_get_error());
  return {EINVAL, what + (reason != nullptr ? std::string(": ") + reason : "")};
}

Error FileError(const std::string& action, const fs::path& path, int code = errno) {
  return {code, "cannot " + action + " " + Quote(path.native()) + ": " + std::strerror(code)};
}

std::time_t Expiry(const X509* certificate) {
  std::tm time{};
  ASN1_TIME_to_tm(X509_get0_notAfter(certificate), &time);
  return timegm(&time);
}

// Makes a key and its certificate, which signs itself if there is no `issuer`.
Result<Identity> MakeIdentity(const std::string& name, int days, const Extensions& extensions,
                              const Identity* issuer) {
  Identity made{Certificate(X509_new()), Key(EVP_EC_gen("P-256"))};
  X509* certificate = made.certificate.get();
  const Identity& signer = issuer != nullptr ? *issuer : made;
  const Owned<BIGNUM, BN_free> serial(BN_new());
  bool ok =
      certificate != nullptr && made.key && serial &&
      X509_set_version(certificate, X509_VERSION_3) == 1 &&
      BN_rand(serial.get(), 127, BN_RAND_TOP_ONE, BN_RAND_BOTTOM_ANY) == 1 &&
      BN_to_ASN1_INTEGER(serial.get(), X509_get_serialNumber(certificate)) != nullptr &&
      // A day early: a node that has just booted may not have set its clock.
      X509_time_adj_ex(X509_getm_notBefore(certificate), -1, 0, nullptr) != nullptr &&
      X509_time_adj_ex(X509_getm_notAfter(certificate), days, 0, nullptr) != nullptr &&
      X509_NAME_add_entry_by_NID(X509_get_subject_name(certificate), NID_commonName, MBSTRING_UTF8,
                                 reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1,
                                 0) == 1 &&
      X509_set_issuer_name(certificate, X509_get_subject_name(signer.certificate.get())) == 1 &&
      X509_set_pubkey(certificate, made.key.get()) == 1;
  if (ok && Expiry(certificate) > Expiry(signer.certificate.get())) {
    ok = X509_set1_notAfter(certificate, X509_get0_notAfter(signer.certificate.get())) == 1;
  }
  X509V3_CTX context{};
  X509V3_set_ctx(&context, signer.certificate.get(), certificate, nullptr, nullptr, 0);
  for (const auto& [id, value] : extensions) {
    if (!ok) break;
    const Owned<X509_EXTENSION, X509_EXTENSION_free> extension(
        X509V3_EXT_conf_nid(nullptr, &context, id, value.c_str()));
    ok = extension && X509_add_ext(certificate, extension.get(), -1) == 1;
  }
  if (!ok || X509_sign(certificate, signer.key.get(), EVP_sha256()) <= 0) {
    return CryptoError("cannot make a certificate for " + name);
  }
  return made;
}

struct FileOptions {
  mode_t mode = 0644;
  std::optional<uid_t> owner;
  bool replace = true;
};

// A reader sees the old file or the whole new one, and a key is never readable on the way.
template <typename Write>
Status WritePem(const fs::path& path, const FileOptions& options, Write write) {
  std::string temporary = path.native() + ".XXXXXX";
  const int fd = mkostemp(temporary.data(), O_CLOEXEC);
  if (fd < 0) return FileError("write", path);
  const Bio file(BIO_new_fd(fd, BIO_CLOSE));
  // A renewal must leave the key readable by whichever user the daemon runs as.
  struct stat old = {};
  const bool inherit =
      !options.owner && lstat(path.c_str(), &old) == 0 && S_ISREG(old.st_mode) && options.replace;
  const bool ok = file && write(file.get()) == 1 &&
                  (inherit ? fchown(fd, old.st_uid, old.st_gid)
                           : fchown(fd, options.owner.value_or(-1), -1)) == 0 &&
                  fchmod(fd, inherit ? old.st_mode & (options.mode | 0660) : options.mode) == 0 &&
                  (options.replace ? rename : link)(temporary.c_str(), path.c_str()) == 0;
  const int code = errno;
  unlink(temporary.c_str());
  return ok ? Status() : FileError("write", path, code);
}

Status WriteCertificate(const fs::path& path, X509* certificate, bool replace) {
  return WritePem(path, {.replace = replace},
                  [&](BIO* file) { return PEM_write_bio_X509(file, certificate); });
}

Result<WrittenCertificate> Save(const Identity& identity, const fs::path& directory,
                                const std::string& name, FileOptions key_options) {
  WrittenCertificate written = {name, directory / (name + ".crt"), directory / (name + ".key"),
                                Expiry(identity.certificate.get())};
  key_options.mode = 0600;
  XRCM_RETURN_IF_ERROR(WritePem(written.key, key_options, [&](BIO* file) {
    return PEM_write_bio_PrivateKey(file, identity.key.get(), nullptr, nullptr, 0, nullptr,
                                    nullptr);
  }));
  XRCM_RETURN_IF_ERROR(
      WriteCertificate(written.certificate, identity.certificate.get(), key_options.replace));
  return written;
}

Result<Bio> OpenAuthorityFile(const fs::path& path) {
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (fd >= 0) return Bio(BIO_new_fd(fd, BIO_CLOSE));
  Error error = FileError("read", path);
  if (error.code == ENOENT) error.message += "; `xrcctl cert init` makes an authority";
  return error;
}

Result<Identity> LoadAuthority(const fs::path& directory) {
  const std::string certificate_name = Quote((directory / "ca.crt").native());
  const std::string key_name = Quote((directory / "ca.key").native());
  XRCM_ASSIGN_OR_RETURN(const Bio certificate_file, OpenAuthorityFile(directory / "ca.crt"));
  XRCM_ASSIGN_OR_RETURN(const Bio key_file, OpenAuthorityFile(directory / "ca.key"));
  Identity authority;
  authority.certificate.reset(PEM_read_bio_X509(certificate_file.get(), nullptr, nullptr, nullptr));
  if (!authority.certificate) return CryptoError(certificate_name + " holds no PEM certificate");
  authority.key.reset(PEM_read_bio_PrivateKey(key_file.get(), nullptr, nullptr, nullptr));
  if (!authority.key) return CryptoError(key_name + " holds no PEM key that can be read");
  if (X509_check_private_key(authority.certificate.get(), authority.key.get()) != 1) {
    return Error{EINVAL,
                 key_name + " is not the key of the first certificate in " + certificate_name};
  }
  if (X509_check_ca(authority.certificate.get()) == 0) {
    return Error{EINVAL, certificate_name + " is not an authority's certificate"};
  }
  if (Expiry(authority.certificate.get()) <= std::time(nullptr)) {
    return Error{EKEYEXPIRED,
                 certificate_name + " has expired; `xrcctl cert init` makes a new one"};
  }
  return authority;
}

Status MakeDirectory(const fs::path& directory) {
  std::error_code error;
  fs::create_directories(directory, error);
  return error ? FileError("create", directory, error.value()) : Status();
}

bool Exists(const fs::path& path) {
  std::error_code ignored;  // The write that follows gives the better message.
  return fs::exists(fs::symlink_status(path, ignored));
}

}  // namespace

Result<WrittenCertificate> CreateAuthority(const fs::path& directory, int days) {
  for (const char* name : {"ca.crt", "ca.key"}) {
    if (Exists(directory / name)) {
      return Error{EEXIST,
                   Quote((directory / name).native()) +
                       " exists, and an authority is never replaced; use another directory"};
    }
  }
  XRCM_RETURN_IF_ERROR(MakeDirectory(directory));
  const Extensions extensions = {{NID_basic_constraints, "critical,CA:TRUE,pathlen:0"},
                                 {NID_key_usage, "critical,keyCertSign,cRLSign"},
                                 {NID_subject_key_identifier, "hash"}};
  XRCM_ASSIGN_OR_RETURN(const Identity authority,
                        MakeIdentity("xrcm authority", days, extensions, nullptr));
  return Save(authority, directory, "ca", {.replace = false});
}

Result<std::vector<WrittenCertificate>> IssueCertificates(const std::vector<std::string>& nodes,
                                                          const IssueOptions& options) {
  if (std::ranges::count(nodes, "ca") != 0) {
    return Error{EINVAL, "a node cannot be called \"ca\": its files would replace the authority's"};
  }
  XRCM_ASSIGN_OR_RETURN(const Identity authority, LoadAuthority(options.authority));
  XRCM_RETURN_IF_ERROR(MakeDirectory(options.out));
  if (!Exists(options.out / "ca.crt")) {
    XRCM_RETURN_IF_ERROR(
        WriteCertificate(options.out / "ca.crt", authority.certificate.get(), false));
  }
  std::vector<WrittenCertificate> written;
  for (const std::string& node : nodes) {
    const Extensions extensions = {{NID_basic_constraints, "critical,CA:FALSE"},
                                   {NID_key_usage, "critical,digitalSignature"},
                                   {NID_ext_key_usage, "serverAuth,clientAuth"},
                                   {NID_subject_alt_name, "DNS:" + node},
                                   {NID_subject_key_identifier, "hash"},
                                   {NID_authority_key_identifier, "keyid,issuer"}};
    XRCM_ASSIGN_OR_RETURN(const Identity identity,
                          MakeIdentity(node, options.days, extensions, &authority));
    XRCM_ASSIGN_OR_RETURN(written.emplace_back(),
                          Save(identity, options.out, node, {.owner = options.owner}));
  }
  return written;
}

}  // namespace xrcm::ctl
