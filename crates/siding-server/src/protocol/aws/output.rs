//! Response encoding for the JSON and Query protocols, with no intermediate representation.

use super::{Protocol, ServiceMetadata, error::Result, xml::escape_xml};

/// A response body that is being written.
pub struct Output<'a> {
    service: &'static ServiceMetadata,
    protocol: Protocol,
    action: &'a str,
    buffer: Vec<u8>,
}

/// The names of a list or a map.
#[derive(Clone, Copy)]
pub struct CollectionNames<'a> {
    /// The name of the field that holds the collection in JSON.
    pub json_field: &'a str,
    /// The name of each member's element in XML.
    pub xml_element: &'a str,
}

/// The result of one entry of a batch request.
pub struct BatchEntryResult<T> {
    pub id: String,
    pub result: Result<T>,
}

impl<'a> Output<'a> {
    pub(super) fn new(service: &'static ServiceMetadata, protocol: Protocol, action: &'a str) -> Self {
        let mut output = Self { service, protocol, action, buffer: Vec::with_capacity(1024) };
        match protocol {
            Protocol::Json => output.write_raw(&["{"]),
            Protocol::Query => {
                output.write_raw(&[
                    "<?xml version=\"1.0\"?><",
                    action,
                    "Response xmlns=\"",
                    service.xml_namespace,
                    "\">",
                ]);
                output.write_result_tag("<");
            }
        }
        output
    }

    fn write_result_tag(&mut self, tag_prefix: &str) {
        if !self.service.actions_without_result.contains(&self.action) {
            self.write_raw(&[tag_prefix, self.action, "Result>"]);
        }
    }

    pub fn into_body(mut self, request_id: &str) -> Vec<u8> {
        match self.protocol {
            Protocol::Json => self.write_raw(&["}"]),
            Protocol::Query => {
                self.write_result_tag("</");
                self.write_raw(&[
                    "<ResponseMetadata><RequestId>",
                    request_id,
                    "</RequestId></ResponseMetadata></",
                    self.action,
                    "Response>",
                ]);
            }
        }
        self.buffer
    }

    fn write_raw(&mut self, fragments: &[&str]) {
        for fragment in fragments {
            self.buffer.extend_from_slice(fragment.as_bytes());
        }
    }

    fn write_separator(&mut self) {
        if !matches!(self.buffer.last(), Some(b'{' | b'[')) {
            self.buffer.push(b',');
        }
    }

    /// Writes the field `name`, whose value `write` writes.
    fn write_field(&mut self, name: &str, write: impl FnOnce(&mut Self)) {
        match self.protocol {
            Protocol::Json => {
                self.write_separator();
                self.write_raw(&["\"", name, "\":"]);
                write(self);
            }
            Protocol::Query => {
                self.write_raw(&["<", name, ">"]);
                write(self);
                self.write_raw(&["</", name, ">"]);
            }
        }
    }

    /// Writes a string value.
    pub fn write_string(&mut self, value: &str) {
        match self.protocol {
            Protocol::Json => {
                serde_json::to_writer(&mut self.buffer, value).expect("writing a string to a vector cannot fail")
            }
            Protocol::Query => escape_xml(value, &mut self.buffer),
        }
    }

    /// Writes an object value, whose fields `write` writes.
    pub fn write_object(&mut self, write: impl FnOnce(&mut Self)) {
        match self.protocol {
            Protocol::Json => {
                self.buffer.push(b'{');
                write(self);
                self.buffer.push(b'}');
            }
            Protocol::Query => write(self),
        }
    }

    pub fn write_text_field(&mut self, name: &str, value: &str) {
        self.write_field(name, |output| output.write_string(value));
    }

    /// Writes a string field. `value` must contain no character that needs escaping in JSON or XML.
    pub fn write_unescaped_field(&mut self, name: &str, value: &str) {
        let quote = if self.protocol == Protocol::Json { "\"" } else { "" };
        self.write_field(name, |output| output.write_raw(&[quote, value, quote]));
    }

    /// Writes a numeric or boolean field.
    pub fn write_unquoted_field(&mut self, name: &str, value: impl ToString) {
        self.write_field(name, |output| output.write_raw(&[&value.to_string()]));
    }

    /// Omits an empty list, as Amazon does, because some clients distinguish it from a missing one.
    pub fn write_list<T>(
        &mut self,
        names: CollectionNames<'_>,
        items: impl IntoIterator<Item = T>,
        mut write: impl FnMut(&mut Self, T),
    ) {
        self.write_collection(names.json_field, ["[", "]"], items, |output, item| match output.protocol {
            Protocol::Json => write(output, item),
            Protocol::Query => output.write_field(names.xml_element, |output| write(output, item)),
        });
    }

    pub fn write_map<K: AsRef<str>, T>(
        &mut self,
        names: CollectionNames<'_>,
        entries: impl IntoIterator<Item = (K, T)>,
        mut write: impl FnMut(&mut Self, T),
    ) {
        self.write_collection(names.json_field, ["{", "}"], entries, |output, (key, value)| match output.protocol {
            Protocol::Json => {
                output.write_string(key.as_ref());
                output.write_raw(&[":"]);
                write(output, value);
            }
            Protocol::Query => output.write_field(names.xml_element, |output| {
                output.write_text_field(if names.xml_element == "Tag" { "Key" } else { "Name" }, key.as_ref());
                output.write_field("Value", |output| write(output, value));
            }),
        });
    }

    pub fn write_string_map(
        &mut self,
        names: CollectionNames<'_>,
        pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) {
        self.write_map(names, pairs, |output, value| output.write_string(value.as_ref()));
    }

    /// Writes an empty list, for a field that the service model marks as required.
    pub fn write_empty_list(&mut self, name: &str) {
        if self.protocol == Protocol::Json {
            self.write_field(name, |output| output.write_raw(&["[]"]));
        }
    }

    /// XML collections are flattened: their members have no enclosing element.
    fn write_collection<T>(
        &mut self,
        name: &str,
        [opening_bracket, closing_bracket]: [&str; 2],
        items: impl IntoIterator<Item = T>,
        mut write: impl FnMut(&mut Self, T),
    ) {
        let mut items = items.into_iter().peekable();
        if self.protocol == Protocol::Query || items.peek().is_none() {
            return items.for_each(|item| write(self, item));
        }
        self.write_field(name, |output| {
            output.write_raw(&[opening_bracket]);
            for item in items {
                output.write_separator();
                write(output, item);
            }
            output.write_raw(&[closing_bracket]);
        });
    }

    /// Writes the `Successful` and `Failed` lists of a batch response. Entry IDs must need no escaping.
    pub fn write_batch_results<T>(&mut self, entries: &[BatchEntryResult<T>], mut write: impl FnMut(&mut Self, &T)) {
        let successes = entries.iter().filter_map(|entry| Some((&entry.id, entry.result.as_ref().ok()?)));
        if successes.clone().next().is_none() {
            self.write_empty_list("Successful");
        }
        let success_element = match self.protocol {
            Protocol::Json => String::new(),
            Protocol::Query => format!("{}ResultEntry", self.action),
        };
        self.write_list(
            CollectionNames { json_field: "Successful", xml_element: &success_element },
            successes,
            |output, (id, success)| {
                output.write_object(|output| {
                    output.write_unescaped_field("Id", id);
                    write(output, success);
                });
            },
        );
        let failures = entries.iter().filter_map(|entry| Some((&entry.id, entry.result.as_ref().err()?)));
        self.write_list(
            CollectionNames { json_field: "Failed", xml_element: "BatchResultErrorEntry" },
            failures,
            |output, (id, error)| {
                output.write_object(|output| {
                    output.write_unescaped_field("Id", id);
                    output.write_unescaped_field("Code", error.code);
                    output.write_text_field("Message", &error.message);
                    output.write_unquoted_field("SenderFault", error.is_sender_fault());
                });
            },
        );
    }
}
