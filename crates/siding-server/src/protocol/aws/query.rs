//! Request decoding for the Query protocol. Parameters are converted to their JSON protocol form, so that one type
//! deserializes both.

use std::{borrow::Cow, collections::BTreeMap};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use siding_core::format_serde_error;

use super::{
    ServiceMetadata,
    error::{AwsError, Result},
};

/// Exceeds the parameter count of any valid request.
pub const MAX_PARAMETERS: usize = 2000;
/// The maximum number of dots in a parameter name. It bounds the recursion depth of the conversion to JSON.
const MAX_NESTING_DEPTH: usize = 6;

/// Converts a parameter to its JSON name and value. Only the service knows which ones are lists, maps or numbers.
pub type ParameterConverter = fn(String, QueryNode) -> (String, Value);

pub struct QueryRequest<T> {
    pub action: Option<String>,
    pub input: T,
}

/// Deserializes the parameters of both `query_string` and `form_body`.
pub(super) fn decode_query_request<T: DeserializeOwned>(
    service: &ServiceMetadata,
    query_string: &[u8],
    form_body: &[u8],
    convert_parameter: ParameterConverter,
) -> Result<QueryRequest<T>> {
    let mut root = QueryNode::default();
    let pairs = [query_string, form_body].into_iter().flat_map(|text| text.split(|byte| *byte == b'&'));
    for (index, pair) in pairs.filter(|pair| !pair.is_empty()).enumerate() {
        let mut parts = pair.splitn(2, |byte| *byte == b'=');
        // Form decoding libraries replace invalid UTF-8, which would silently corrupt a message.
        let name = String::from_utf8(decode_form_component(parts.next().unwrap_or_default()))
            .map_err(|_| (service.build_encoding_error)("A parameter name is not UTF-8.".to_owned()))?;
        let value = String::from_utf8(decode_form_component(parts.next().unwrap_or_default()))
            .map_err(|_| (service.build_encoding_error)(format!("The value of parameter {name:.80} is not UTF-8.")))?;
        if index >= MAX_PARAMETERS {
            return Err(AwsError::malformed_input(format_args!(
                "The request has too many parameters; the limit is {MAX_PARAMETERS}."
            )));
        }
        root.insert_parameter(&name, value)?;
    }
    let action = root.children.remove("Action").and_then(|action| action.text);
    let input = serde_path_to_error::deserialize(root.into_object(convert_parameter))
        .map_err(|error| AwsError::invalid_value(format_serde_error(&error)))?;
    Ok(QueryRequest { action, input })
}

/// Decodes `+` and percent escapes in one name or value of a form.
pub fn decode_form_component(text: &[u8]) -> Vec<u8> {
    let with_spaces: Cow<'_, [u8]> = if text.contains(&b'+') {
        text.iter().map(|byte| if *byte == b'+' { b' ' } else { *byte }).collect()
    } else {
        text.into()
    };
    percent_encoding::percent_decode(&with_spaces).collect()
}

/// A node in the tree that dotted parameter names form.
#[derive(Default)]
pub struct QueryNode {
    text: Option<String>,
    children: BTreeMap<String, QueryNode>,
}

impl QueryNode {
    fn insert_parameter(&mut self, name: &str, value: String) -> Result<()> {
        if name.matches('.').count() > MAX_NESTING_DEPTH {
            return Err(AwsError::malformed_input(format_args!(
                "The parameter {name:.80} is nested too deeply; the limit is {MAX_NESTING_DEPTH} levels."
            )));
        }
        let node = name.split('.').fold(self, |node, segment| node.children.entry(segment.to_owned()).or_default());
        // A signature does not cover the order of query parameters, so the order must not select a value.
        if node.text.as_ref().is_some_and(|previous_value| *previous_value != value) {
            return Err(AwsError::from_invalid_parameter(
                &format!("{name:.80}"),
                "It is repeated with different values",
            ));
        }
        node.text = Some(value);
        Ok(())
    }

    /// Returns the members of a list in index order. Old clients omit the index of a single member.
    fn into_members(mut self) -> impl Iterator<Item = Self> {
        let indexed = self.children.extract_if(.., |name, _| name.parse::<u32>().is_ok());
        let mut members: BTreeMap<u32, Self> = indexed.map(|(name, node)| (name.parse().unwrap_or(0), node)).collect();
        if self.text.is_some() || !self.children.is_empty() {
            members.insert(0, self);
        }
        members.into_values()
    }

    pub fn into_value(self, convert_parameter: ParameterConverter) -> Value {
        match self.text {
            Some(text) => text.into(),
            None => self.into_object(convert_parameter),
        }
    }

    /// A value that is not an integer is left unconverted, so that deserialization reports it.
    pub fn into_integer(self, convert_parameter: ParameterConverter) -> Value {
        match self.text.as_deref().and_then(|text| text.parse::<i64>().ok()) {
            Some(integer) => integer.into(),
            None => self.into_value(convert_parameter),
        }
    }

    /// Omits empty members, because clients encode an empty list as `Name=`.
    pub fn into_list(self, convert_parameter: ParameterConverter) -> Value {
        self.into_members()
            .filter(|member| member.text.as_ref().is_none_or(|text| !text.is_empty()))
            .map(|member| member.into_value(convert_parameter))
            .collect()
    }

    /// Converts a list whose members have the children `key_name` and `Value` to an object.
    pub fn into_map(self, key_name: &str, convert_parameter: ParameterConverter) -> Value {
        let into_entry = |mut member: Self| {
            let key = member.children.remove(key_name)?.text?;
            let value = member.children.remove("Value").map_or("".into(), |node| node.into_value(convert_parameter));
            Some((key, value))
        };
        self.into_members().filter_map(into_entry).collect::<Map<_, _>>().into()
    }

    fn into_object(self, convert_parameter: ParameterConverter) -> Value {
        self.children.into_iter().map(|(name, node)| convert_parameter(name, node)).collect::<Map<_, _>>().into()
    }
}
