//! SIGHUP: reloads the settings file and the TLS certificate. An error in one does not prevent the other.

use std::{path::Path, sync::Arc};

use anyhow::bail;
use tokio::signal::unix::Signal;

use super::{ServerOptions, declare, services::Services};
use crate::net::certificate::ServerCertificate;

pub struct Reloader {
    pub services: Services,
    /// The flags and environment variables, without the settings file.
    pub arguments: ServerOptions,
    /// The options that are in effect.
    pub active_options: ServerOptions,
    pub certificate: Option<Arc<ServerCertificate>>,
}

impl Reloader {
    pub async fn handle_signals(mut self, mut hangup: Signal) {
        while hangup.recv().await.is_some() {
            if let Some(path) = self.arguments.config.clone() {
                match self.reload_settings_file(&path).await {
                    Ok(()) => tracing::info!("reloaded the settings file {}", path.display()),
                    Err(error) => tracing::error!("cannot reload the settings file {}: {error:#}", path.display()),
                }
            }
            self.reload_certificate();
            if self.arguments.config.is_none() && self.certificate.is_none() {
                tracing::info!("received SIGHUP, but there is no settings file or TLS certificate to reload");
            }
        }
    }

    async fn reload_settings_file(&mut self, path: &Path) -> anyhow::Result<()> {
        if path == Path::new("-") {
            bail!("standard input cannot be read twice");
        }
        let options = self.arguments.clone().merge_settings_file()?;
        let has_tls = options.get_tls_paths()?.is_some();
        declare::apply_settings_file(&self.services, &options).await?;
        // The paths can change, but enabling or disabling TLS requires a restart.
        if has_tls && self.certificate.is_some() {
            self.active_options.tls_cert.clone_from(&options.tls_cert);
            self.active_options.tls_key.clone_from(&options.tls_key);
        }
        for name in self.active_options.list_changed_options(&options) {
            tracing::warn!("the option `{name}` has changed in {}; it needs a restart to take effect", path.display());
        }
        Ok(())
    }

    fn reload_certificate(&self) {
        let ServerOptions { tls_cert: Some(certificate_path), tls_key: Some(key_path), .. } = &self.active_options
        else {
            return;
        };
        let Some(certificate) = &self.certificate else { return };
        match certificate.reload_files(certificate_path, key_path) {
            Ok(()) => tracing::info!("reloaded the TLS certificate {}", certificate_path.display()),
            Err(error) => {
                tracing::error!("cannot reload the TLS certificate; the previous one stays in use: {error:#}")
            }
        }
    }
}
