//! Request decoding for the JSON protocol.

use serde::de::DeserializeOwned;

use super::{
    error::{AwsError, Result},
    query::MAX_PARAMETERS,
};
use crate::{http::json::deserialize_json, util::json::check_json_complexity};

/// Deserializes the parameters in `body`. An empty body has no parameters.
pub fn decode_json_request<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    check_json_complexity(body, MAX_PARAMETERS).map_err(AwsError::malformed_input)?;
    deserialize_json(if body.is_empty() { b"{}" } else { body }).map_err(AwsError::malformed_input)
}
