#include <array>

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <tensorcall/base/error.h>
#include <tensorcall/base/openssl_lock.h>
#include <tensorcall/transport/connection/tls.h>

namespace tensorcall::detail {
namespace {

constexpr std::string_view kKeyName = "tensorcall";
constexpr std::array<unsigned char, 2> kAes128GcmSha256{0x13, 0x01};
// RFC 8446 allows a key of AES-GCM 2^24.5 records, and OpenSSL does not count them.
constexpr uint64_t kRecordsPerKey = uint64_t{1} << 20U;

}  // namespace

struct Tls::Glue {
  static Tls& session_of(BIO* bio) { return *static_cast<Tls*>(BIO_get_data(bio)); }

  static int read(BIO* bio, char* room, size_t size, size_t* filled) {
    Tls& tls = session_of(bio);
    BIO_clear_retry_flags(bio);
    if (tls.input_ == nullptr || tls.input_->empty()) {
      tls.is_starved_ = true;
      BIO_set_retry_read(bio);
      return 0;
    }
    *filled = tls.input_->copy(room, size);
    tls.input_->remove_prefix(*filled);
    return 1;
  }

  static int write(BIO* bio, const char* data, size_t size, size_t* taken) try {
    // Only an alert is written while decrypting, and the session has failed by then.
    if (Bytes* output = session_of(bio).output_) {
      output->append(data, size);
    }
    *taken = size;
    return 1;
  } catch (const std::bad_alloc&) {
    return 0;
  }

  static long control(BIO* /*bio*/, int command, long /*number*/, void* /*pointer*/) {
    return command == BIO_CTRL_FLUSH ? 1 : 0;
  }

  /// OpenSSL takes a shared key in the form of a session to resume.
  static int find_key(SSL* ssl, const unsigned char* /*name*/, size_t /*size*/,
                      SSL_SESSION** session) {
    const std::string& key = session_of(SSL_get_rbio(ssl)).key_;
    *session = SSL_SESSION_new();
    if (*session != nullptr &&
        SSL_SESSION_set1_master_key(*session, reinterpret_cast<const unsigned char*>(key.data()),
                                    key.size()) == 1 &&
        SSL_SESSION_set_cipher(*session, SSL_CIPHER_find(ssl, kAes128GcmSha256.data())) == 1 &&
        SSL_SESSION_set_protocol_version(*session, TLS1_3_VERSION) == 1) {
      return 1;
    }
    SSL_SESSION_free(std::exchange(*session, nullptr));
    return 0;
  }

  static int offer_key(SSL* ssl, const EVP_MD* /*digest*/, const unsigned char** name, size_t* size,
                       SSL_SESSION** session) {
    *name = reinterpret_cast<const unsigned char*>(kKeyName.data());
    *size = kKeyName.size();
    return find_key(ssl, *name, *size, session);
  }

  static BIO_METHOD* make_method() {
    BIO_METHOD* method = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "tensorcall");
    if (method == nullptr) {
      throw std::bad_alloc();
    }
    BIO_meth_set_read_ex(method, &read);
    BIO_meth_set_write_ex(method, &write);
    BIO_meth_set_ctrl(method, &control);
    return method;
  }

  static SSL_CTX* make_context() {
    SSL_CTX* context = SSL_CTX_new(TLS_method());
    // With these groups a client's first message fits the datagram that asks for a status.
    if (context == nullptr || SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
        SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) != 1 ||
        SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") != 1 ||
        SSL_CTX_set1_groups_list(context, "X25519:P-256") != 1) {
      SSL_CTX_free(context);
      throw Error("this OpenSSL offers no TLS 1.3 with AES-128-GCM and X25519");
    }
    // The host's openssl.cnf may have set the first, which would give up forward secrecy.
    SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_psk_use_session_callback(context, &offer_key);
    SSL_CTX_set_psk_find_session_callback(context, &find_key);
    return context;
  }

  /// Points OpenSSL at the buffers of one call.
  class Call {
   public:
    Call(Tls& tls, std::string_view* input, Bytes* output) : lock_(tls.mutex_) {
      prepare_thread_for_openssl();
      tls.input_ = input;
      tls.output_ = output;
      tls.is_starved_ = false;
    }

   private:
    std::scoped_lock<std::mutex> lock_;
  };
};

Tls::Tls(const Signer& signer, Role role) : key_(signer.tls_key()) {
  const auto lock = lock_for_openssl();
  static SSL_CTX* const context = Glue::make_context();
  static BIO_METHOD* const method = Glue::make_method();
  ssl_ = SSL_new(context);
  BIO* bio = ssl_ == nullptr ? nullptr : BIO_new(method);
  if (bio == nullptr) {
    SSL_free(ssl_);
    throw std::bad_alloc();
  }
  BIO_set_data(bio, this);
  BIO_set_init(bio, 1);
  SSL_set_bio(ssl_, bio, bio);
  role == Role::Client ? SSL_set_connect_state(ssl_) : SSL_set_accept_state(ssl_);
}

Tls::~Tls() {
  const auto lock = lock_for_openssl();
  SSL_free(ssl_);
}

bool Tls::shake_hands(std::string_view& input, Bytes& output) {
  const Glue::Call call(*this, &input, &output);
  const auto lock = lock_for_openssl();
  if (SSL_do_handshake(ssl_) != 1) {
    if (!is_starved_) {
      fail();
    }
    return false;
  }
  // A server that shows a certificate in place of the key gets this far.
  if (SSL_session_reused(ssl_) != 1) {
    throw WrongToken();
  }
  return true;
}

bool Tls::has_seen_key() {
  const std::scoped_lock lock(mutex_);
  return SSL_session_reused(ssl_) == 1;
}

Bytes Tls::answer_with(std::string_view client_hello, std::string_view text) {
  Bytes output;
  const Glue::Call call(*this, &client_hello, &output);
  const auto lock = lock_for_openssl();
  char none = 0;
  size_t size = 0;
  // Only a server that has looked for early data may write before the client has finished.
  if (SSL_read_early_data(ssl_, &none, 1, &size) != SSL_READ_EARLY_DATA_FINISH ||
      SSL_session_reused(ssl_) != 1 ||
      SSL_write_early_data(ssl_, text.data(), text.size(), &size) != 1) {
    fail();
  }
  return output;
}

void Tls::encrypt(std::string_view text, Bytes& output) {
  if (text.empty()) {
    return;  // A new key must be announced by a write, or the next read would try to.
  }
  const Glue::Call call(*this, nullptr, &output);
  if (records_under_key_ >= kRecordsPerKey) {
    records_under_key_ = 0;
    if (SSL_key_update(ssl_, SSL_KEY_UPDATE_NOT_REQUESTED) != 1) {
      fail();
    }
  }
  records_under_key_ += 1 + text.size() / SSL3_RT_MAX_PLAIN_LENGTH;
  if (size_t taken = 0; SSL_write_ex(ssl_, text.data(), text.size(), &taken) != 1) {
    fail();
  }
}

size_t Tls::decrypt(std::string_view& input, std::span<char> room) {
  const Glue::Call call(*this, &input, nullptr);
  size_t filled = 0;
  while (filled < room.size() && (has_decrypted_bytes_ || !input.empty())) {
    size_t size = 0;
    if (SSL_read_ex(ssl_, room.data() + filled, room.size() - filled, &size) != 1 && !is_starved_) {
      fail();
    }
    filled += size;
    has_decrypted_bytes_ = !is_starved_ && SSL_pending(ssl_) > 0;
    is_inside_record_ = is_starved_ && SSL_has_pending(ssl_) == 1;
  }
  return filled;
}

void Tls::fail() {
  const unsigned long error = ERR_peek_last_error();
  ERR_clear_error();
  const int reason = ERR_GET_REASON(error);
  // Versions of OpenSSL differ in the alert that they send for a wrong key.
  if (reason == SSL_R_BINDER_DOES_NOT_VERIFY || reason == SSL_R_TLSV1_ALERT_DECRYPT_ERROR ||
      reason == SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER) {
    throw WrongToken();
  }
  const char* text = ERR_reason_error_string(error);
  throw ProtocolError(std::string("TLS failed: ") + (text != nullptr ? text : "it has ended"));
}

}  // namespace tensorcall::detail
