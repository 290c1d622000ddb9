//! Propagates W3C trace context in a message's headers, from the push to the handler.

use tracing::Span;

use crate::{Header, Message, StoredMessage};

/// The names of the trace context headers.
pub const HEADERS: [&str; 2] = ["traceparent", "tracestate"];

/// Adds the current span's context to `message`, unless it has a `traceparent` header.
#[inline]
pub fn inject_context(message: Message) -> Message {
    #[cfg(feature = "opentelemetry")]
    {
        use opentelemetry::trace::TraceContextExt;
        use tracing_opentelemetry::OpenTelemetrySpanExt;

        let current = Span::current();
        if !current.is_none() && message.content.get_header(HEADERS[0]).is_none() {
            let context = current.context().span().span_context().clone();
            if context.is_valid() {
                let parent = format!("00-{}-{}-{:02x}", context.trace_id(), context.span_id(), context.trace_flags());
                let message = message.header(HEADERS[0], parent);
                let state = context.trace_state().header();
                return if state.is_empty() { message } else { message.header(HEADERS[1], state) };
            }
        }
    }
    message
}

/// Sets the parent of `span` from the header values `parent` and `state`. Requires the `opentelemetry` feature.
pub fn set_parent_context(span: &Span, parent: &str, state: Option<&str>) {
    #[cfg(feature = "opentelemetry")]
    {
        use opentelemetry::trace::{SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId};
        use tracing_opentelemetry::OpenTelemetrySpanExt;

        let parse_context = || {
            let mut fields = parent.split('-').skip(1);
            let trace_id = TraceId::from_hex(fields.next()?).ok()?;
            let span_id = SpanId::from_hex(fields.next()?).ok()?;
            let flags = TraceFlags::new(u8::from_str_radix(fields.next()?, 16).ok()?);
            let trace_state = state.and_then(|state| state.parse().ok()).unwrap_or_default();
            Some(SpanContext::new(trace_id, span_id, flags, true, trace_state))
        };
        if let Some(remote) = parse_context().filter(SpanContext::is_valid) {
            // It fails only when no OpenTelemetry layer is installed.
            drop(span.set_parent(opentelemetry::Context::new().with_remote_span_context(remote)));
        }
    }
    #[cfg(not(feature = "opentelemetry"))]
    let _ = (span, parent, state);
}

/// Creates the span in which `message` is handled, or a disabled span if it has no trace context.
#[inline]
pub(crate) fn create_job_span(queue_name: &str, message: &StoredMessage) -> Span {
    let [parent, state] = HEADERS.map(|name| message.get_header(name).and_then(Header::as_str));
    let Some(parent) = parent else { return Span::none() };
    let span = tracing::info_span!(
        parent: None,
        "process",
        otel.kind = "consumer",
        messaging.system = "siding",
        messaging.destination.name = queue_name,
        messaging.message.id = %message.id,
        traceparent = parent,
    );
    set_parent_context(&span, parent, state);
    span
}
