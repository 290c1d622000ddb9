//! The trusted certificate authorities.

use rustls::RootCertStore;

/// Loads the system's root certificates, or those in `SSL_CERT_FILE`.
pub fn load_system_roots() -> RootCertStore {
    let loaded = rustls_native_certs::load_native_certs();
    for error in &loaded.errors {
        tracing::debug!(%error, "failed to load a source of root certificates");
    }
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(loaded.certs);
    roots
}
