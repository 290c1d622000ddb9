//! The TLS certificate of both ports, which can be replaced while the server runs.

use std::{path::Path, sync::Arc};

use anyhow::Context;
use parking_lot::RwLock;
use rustls::{
    ServerConfig,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio_rustls::TlsAcceptor;

#[derive(Debug)]
pub struct ServerCertificate(RwLock<Arc<CertifiedKey>>);

impl ServerCertificate {
    pub fn load_files(certificate_path: &Path, key_path: &Path) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self(RwLock::new(read_certified_key(certificate_path, key_path)?))))
    }

    /// Replaces the certificate for new connections. After an error, the previous certificate stays in use.
    pub fn reload_files(&self, certificate_path: &Path, key_path: &Path) -> anyhow::Result<()> {
        let certified_key = read_certified_key(certificate_path, key_path)?;
        *self.0.write() = certified_key;
        Ok(())
    }

    pub fn create_acceptor(self: Arc<Self>) -> anyhow::Result<TlsAcceptor> {
        let builder = ServerConfig::builder_with_provider(Arc::new(default_provider()));
        let config = builder.with_safe_default_protocol_versions()?.with_no_client_auth().with_cert_resolver(self);
        Ok(Arc::new(config).into())
    }
}

impl ResolvesServerCert for ServerCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.read().clone())
    }
}

fn read_certified_key(certificate_path: &Path, key_path: &Path) -> anyhow::Result<Arc<CertifiedKey>> {
    let chain = CertificateDer::pem_file_iter(certificate_path).and_then(Iterator::collect);
    let chain = chain.with_context(|| format!("cannot read the certificate {}", certificate_path.display()))?;
    let key = PrivateKeyDer::from_pem_file(key_path)
        .with_context(|| format!("cannot read the key {}", key_path.display()))?;
    let certified_key = CertifiedKey::from_der(chain, key, &default_provider()).with_context(|| {
        format!("the TLS certificate {} and key {} cannot be used", certificate_path.display(), key_path.display())
    })?;
    Ok(Arc::new(certified_key))
}
