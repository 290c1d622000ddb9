//! Configures logging and OpenTelemetry span export.

use std::io::IsTerminal;

use tracing_subscriber::{EnvFilter, layer::SubscriberExt, util::SubscriberInitExt};

use crate::config::get_environment_variable;

/// Exports the remaining spans when it is dropped.
pub struct Telemetry {
    #[cfg(feature = "opentelemetry")]
    provider: Option<opentelemetry_sdk::trace::SdkTracerProvider>,
}

pub fn start_telemetry() -> anyhow::Result<Telemetry> {
    let directives = get_environment_variable("SIDING_LOG").unwrap_or_else(|| "info,tokio_postgres=warn".to_owned());
    let filter = EnvFilter::try_new(&directives)
        .map_err(|error| anyhow::anyhow!("SIDING_LOG={directives:?} is not a log filter, such as `debug`: {error}"))?;
    let log_layer = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false);
    let subscriber = tracing_subscriber::registry().with(filter).with(log_layer);
    #[cfg(feature = "opentelemetry")]
    {
        use opentelemetry::trace::TracerProvider;
        use opentelemetry_sdk::{Resource, trace::SdkTracerProvider};

        // Spans are exported only if a collector endpoint is set.
        let has_endpoint = ["OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"]
            .map(get_environment_variable)
            .iter()
            .any(Option::is_some);
        // The exporter's HTTP client uses the process's default, and fails without one. An error here means
        // that a default is installed already.
        drop(rustls::crypto::aws_lc_rs::default_provider().install_default());
        let exporter =
            has_endpoint.then(|| opentelemetry_otlp::SpanExporter::builder().with_http().build()).transpose()?;
        let service_name = get_environment_variable("OTEL_SERVICE_NAME").unwrap_or_else(|| "siding".to_owned());
        let provider = exporter.map(|exporter| {
            SdkTracerProvider::builder()
                .with_resource(Resource::builder().with_service_name(service_name).build())
                .with_batch_exporter(exporter)
                .build()
        });
        let tracer = provider.as_ref().map(|provider| provider.tracer("siding"));
        subscriber.with(tracer.map(|tracer| tracing_opentelemetry::layer().with_tracer(tracer))).init();
        Ok(Telemetry { provider })
    }
    #[cfg(not(feature = "opentelemetry"))]
    {
        subscriber.init();
        Ok(Telemetry {})
    }
}

#[cfg(feature = "opentelemetry")]
impl Drop for Telemetry {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.provider.take().map(|provider| provider.shutdown()) {
            tracing::warn!(%error, "cannot export the remaining spans");
        }
    }
}
