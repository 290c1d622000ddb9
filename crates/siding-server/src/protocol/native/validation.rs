//! Refuses a query parameter or a body that the route's OpenAPI operation does not declare. Its handler would
//! ignore them.

use std::sync::Arc;

use axum::{
    body::Body,
    extract::{Request, State},
    http::Method,
    middleware::Next,
    response::Response,
};
use utoipa::openapi::{OpenApi, RefOr, path::ParameterIn};

use crate::{
    error::{Result, ServiceError},
    http::body,
};

/// The input that one route accepts.
pub struct RouteInput {
    method: Method,
    /// The segments of its path. `None` is a path parameter.
    segments: Vec<Option<String>>,
    query_parameters: Vec<String>,
    has_body: bool,
}

impl RouteInput {
    fn is_match(&self, request: &Request) -> bool {
        // Compares from the last segment, because the routes share long prefixes.
        let mut segments = request.uri().path().rsplit('/');
        let matches_segment = |expected: &Option<String>| {
            segments.next().is_some_and(|actual| expected.as_ref().is_none_or(|expected| expected == actual))
        };
        self.method == request.method() && self.segments.iter().rev().all(matches_segment) && segments.next().is_none()
    }
}

pub fn list_route_inputs(document: &OpenApi) -> Arc<[RouteInput]> {
    let mut routes = Vec::new();
    for (path, item) in &document.paths.paths {
        let operations = [
            (Method::GET, &item.get),
            (Method::POST, &item.post),
            (Method::PUT, &item.put),
            (Method::PATCH, &item.patch),
            (Method::DELETE, &item.delete),
        ];
        for (method, operation) in operations {
            let Some(operation) = operation else { continue };
            let parameters = operation.parameters.iter().flatten().filter_map(|parameter| match parameter {
                RefOr::T(parameter) => Some(parameter),
                RefOr::Ref(_) => None,
            });
            routes.push(RouteInput {
                method,
                segments: path
                    .split('/')
                    .map(|segment| (!segment.starts_with('{')).then(|| segment.to_owned()))
                    .collect(),
                query_parameters: parameters
                    .filter(|parameter| parameter.parameter_in == ParameterIn::Query)
                    .map(|parameter| parameter.name.clone())
                    .collect(),
                has_body: operation.request_body.is_some(),
            });
        }
    }
    routes.into()
}

pub async fn refuse_undeclared_input(
    State(routes): State<Arc<[RouteInput]>>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    if let Some(route) = routes.iter().find(|route| route.is_match(&request)) {
        refuse_unknown_query(request.uri().query(), &route.query_parameters)?;
        if !route.has_body {
            refuse_body(request.body_mut()).await?;
        }
    }
    Ok(next.run(request).await)
}

fn refuse_unknown_query(query: Option<&str>, known_names: &[String]) -> Result<()> {
    for pair in query.unwrap_or_default().split('&').filter(|pair| !pair.is_empty()) {
        let name = pair.split_once('=').map_or(pair, |(name, _)| name);
        let name = percent_encoding::percent_decode_str(name).decode_utf8_lossy();
        if !known_names.iter().any(|known| *known == name) {
            let accepted = if known_names.is_empty() { "none".to_owned() } else { known_names.join(", ") };
            return Err(ServiceError::invalid(format_args!(
                "unknown query parameter `{name:.80}`; this route accepts {accepted}"
            )));
        }
    }
    Ok(())
}

/// Refuses any body but whitespace and `{}`, which clients send for a request without fields.
async fn refuse_body(request_body: &mut Body) -> Result<()> {
    let mut expected_bytes = b"{}".iter();
    while let Some(chunk) = body::read_chunk(request_body).await? {
        if !chunk.iter().filter(|byte| !byte.is_ascii_whitespace()).all(|byte| expected_bytes.next() == Some(byte)) {
            return Err(ServiceError::invalid(
                "this route accepts no request body; /v1/openapi.json lists its parameters",
            ));
        }
    }
    Ok(())
}
