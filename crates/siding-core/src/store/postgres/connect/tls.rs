//! The TLS configuration that libpq's `ssl*` parameters describe.

use std::sync::Arc;

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme, SupportedProtocolVersion,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    version::{TLS12, TLS13},
};
use tokio_postgres::config::SslMode;

use super::parameters::{Parameter, Parameters, build_settings_error};
use crate::{Result, tls::load_system_roots};

/// The value of `sslrootcert` that selects the system's certificate authorities.
const SYSTEM_ROOTS: &str = "system";
const PROTOCOL_VERSION_NAMES: [&str; 4] = ["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"];

/// What is verified in the server's certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verification {
    None,
    Issuer,
    IssuerAndHostName,
}

/// Removes the TLS parameters from `parameters`, and returns the mode and configuration that they describe.
pub fn build_tls_config(parameters: &mut Parameters) -> Result<(SslMode, ClientConfig)> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let root_certificate = parameters.remove("sslrootcert");
    let (mode, verification) = resolve_ssl_mode(parameters, root_certificate.as_ref())?;
    let verifier = CertificateVerifier::new(verification, root_certificate, parameters.remove("sslcrl"), &provider)?;
    let builder = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&resolve_protocol_versions(parameters)?)
        .map_err(build_settings_error)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));

    let mut config = match (parameters.remove("sslcert"), parameters.remove("sslkey")) {
        (None, None) => builder.with_no_client_auth(),
        (Some(certificate), None) => return Err(certificate.build_error("sslkey must be set too")),
        (None, Some(key)) => return Err(key.build_error("sslcert must be set too")),
        (Some(certificate), Some(key)) => {
            let private_key = PrivateKeyDer::from_pem_file(&key.value).map_err(|error| key.build_error(error))?;
            let chain = read_pem_file(&certificate)?;
            builder.with_client_auth_cert(chain, private_key).map_err(|error| key.build_error(error))?
        }
    };
    if let Some(sni) = parameters.remove("sslsni") {
        config.enable_sni = sni.parse_value::<u8>("0 or 1")? != 0;
    }
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    parameters.remove_fixed("sslcertmode", &["allow"])?;
    parameters.remove_fixed("sslcompression", &["0"])?;
    parameters.remove_fixed("gssencmode", &["disable", "prefer"])?;
    Ok((mode, config))
}

fn resolve_ssl_mode(
    parameters: &mut Parameters,
    root_certificate: Option<&Parameter>,
) -> Result<(SslMode, Verification)> {
    let uses_system_roots = root_certificate.is_some_and(|root| root.value == SYSTEM_ROOTS);
    // As in libpq, a root certificate turns on verification in every mode that uses TLS.
    let default_verification = if root_certificate.is_some() { Verification::Issuer } else { Verification::None };
    let (mut mode, verification) = match parameters.remove("sslmode") {
        None if uses_system_roots => (SslMode::Require, Verification::IssuerAndHostName),
        None => (SslMode::Prefer, default_verification),
        Some(sslmode) => match sslmode.value.as_str() {
            "disable" => (SslMode::Disable, Verification::None),
            "allow" | "prefer" => (SslMode::Prefer, default_verification),
            "require" => (SslMode::Require, default_verification),
            "verify-ca" => (SslMode::Require, Verification::Issuer),
            "verify-full" => (SslMode::Require, Verification::IssuerAndHostName),
            _ => return Err(sslmode.build_error("expected disable, allow, prefer, require, verify-ca or verify-full")),
        },
    };
    // These older spellings can only strengthen the mode, so they never undo `PGSSLMODE=verify-full`.
    for flag in ["ssl", "requiressl"].into_iter().filter_map(|name| parameters.remove(name)) {
        match flag.value.as_str() {
            "true" | "1" => mode = SslMode::Require,
            "false" | "0" => {}
            _ => return Err(flag.build_error("expected true or false; use sslmode for other modes")),
        }
    }
    Ok((mode, verification))
}

fn resolve_protocol_versions(parameters: &mut Parameters) -> Result<Vec<&'static SupportedProtocolVersion>> {
    let mut remove_version_index = |name: &str, default_index: usize| {
        let Some(version) = parameters.remove(name) else { return Ok(default_index) };
        let index = PROTOCOL_VERSION_NAMES.iter().position(|name| name.eq_ignore_ascii_case(&version.value));
        index.ok_or_else(|| version.build_error(format_args!("expected one of {}", PROTOCOL_VERSION_NAMES.join(", "))))
    };
    let min_index = remove_version_index("ssl_min_protocol_version", 0)?;
    let max_index = remove_version_index("ssl_max_protocol_version", PROTOCOL_VERSION_NAMES.len() - 1)?;
    let implemented_versions = [None, None, Some(&TLS12), Some(&TLS13)];
    let versions: Vec<_> = (min_index..=max_index).filter_map(|index| implemented_versions[index]).collect();
    if versions.is_empty() {
        return Err(build_settings_error(
            "ssl_min_protocol_version and ssl_max_protocol_version exclude both TLSv1.2 and TLSv1.3",
        ));
    }
    Ok(versions)
}

/// Reads every item of type `T` from the file that `path` names. It must contain at least one.
fn read_pem_file<T: PemObject>(path: &Parameter) -> Result<Vec<T>> {
    let items: Vec<T> =
        T::pem_file_iter(&path.value).and_then(Iterator::collect).map_err(|error| path.build_error(error))?;
    if items.is_empty() {
        return Err(path.build_error("the file contains no PEM section of the expected type"));
    }
    Ok(items)
}

#[derive(Debug)]
struct CertificateVerifier {
    verification: Verification,
    /// `None` if `verification` is `None`.
    webpki_verifier: Option<Arc<WebPkiServerVerifier>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl CertificateVerifier {
    fn new(
        verification: Verification,
        root_certificate: Option<Parameter>,
        revocation_list: Option<Parameter>,
        provider: &Arc<CryptoProvider>,
    ) -> Result<Self> {
        let algorithms = provider.signature_verification_algorithms;
        if verification == Verification::None {
            if let Some(revocation_list) = revocation_list {
                return Err(revocation_list.build_error("it needs sslmode=verify-ca or sslmode=verify-full"));
            }
            return Ok(Self { verification, webpki_verifier: None, algorithms });
        }
        let roots = match root_certificate.filter(|root| root.value != SYSTEM_ROOTS) {
            Some(path) => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(read_pem_file::<CertificateDer<'static>>(&path)?);
                roots
            }
            // Anyone can get a public certificate for some name, so its issuer alone proves nothing.
            None if verification == Verification::Issuer => {
                return Err(build_settings_error("set sslrootcert to a file, or use sslmode=verify-full"));
            }
            None => load_system_roots(),
        };
        let mut builder = WebPkiServerVerifier::builder_with_provider(Arc::new(roots), provider.clone());
        if let Some(path) = revocation_list {
            builder = builder.with_crls(read_pem_file::<CertificateRevocationListDer<'static>>(&path)?);
        }
        let webpki_verifier = builder.build().map_err(build_settings_error)?;
        Ok(Self { verification, webpki_verifier: Some(webpki_verifier), algorithms })
    }
}

impl ServerCertVerifier for CertificateVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        server_name: &ServerName<'_>,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(verifier) = &self.webpki_verifier else { return Ok(ServerCertVerified::assertion()) };
        match verifier.verify_server_cert(certificate, intermediates, server_name, ocsp_response, now) {
            // rustls checks the host name last, so the issuer is valid.
            Err(rustls::Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            )) if self.verification == Verification::Issuer => Ok(ServerCertVerified::assertion()),
            result => result,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
