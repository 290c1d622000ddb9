//! Exchanges and bindings. They are below the protocol adapters, so that any node can route a dead letter.

mod topic;

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use self::topic::PatternTrie;
use crate::{
    Header, Headers, QueueId,
    store::{Document, DocumentKey},
};

/// Routes each published message to the queues whose bindings match it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exchange {
    /// How bindings are matched.
    pub kind: ExchangeKind,
    /// Whether it was declared durable.
    pub durable: bool,
    /// Whether it is deleted with its last binding.
    pub auto_delete: bool,
    /// Whether only other exchanges may publish to it.
    pub internal: bool,
    /// Whether a message's `x-delay` header delays it.
    pub delayed: bool,
    /// The exchange that receives messages that match no binding.
    pub alternate: Option<String>,
}

/// How an exchange matches its bindings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExchangeKind {
    /// The binding's key is the routing key.
    Direct,
    /// Every binding matches.
    Fanout,
    /// The binding's key is a pattern of dotted words, where `*` is one word and `#` any number.
    Topic,
    /// The binding's arguments are among the headers.
    Headers,
}

impl Exchange {
    /// The catalog document kind of an exchange.
    pub const KIND: &str = "exchange";

    /// A durable exchange with no options.
    pub const fn new(kind: ExchangeKind) -> Self {
        Self { kind, durable: true, auto_delete: false, internal: false, delayed: false, alternate: None }
    }

    /// Returns the exchange `name` if it is one that every app has without declaring it.
    fn get_built_in(name: &str) -> Option<&'static Self> {
        static DIRECT: Exchange = Exchange::new(ExchangeKind::Direct);
        static FANOUT: Exchange = Exchange::new(ExchangeKind::Fanout);
        static TOPIC: Exchange = Exchange::new(ExchangeKind::Topic);
        static HEADERS: Exchange = Exchange::new(ExchangeKind::Headers);
        match name {
            "" | "amq.direct" => Some(&DIRECT),
            "amq.fanout" => Some(&FANOUT),
            "amq.topic" => Some(&TOPIC),
            "amq.headers" | "amq.match" => Some(&HEADERS),
            _ => None,
        }
    }
}

/// Routes an exchange's matching messages to a queue or to another exchange.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Binding {
    /// The name of the source exchange.
    pub source: String,
    /// The destination queue or exchange.
    pub destination: Destination,
    /// What a direct or topic exchange matches.
    pub key: String,
    /// What a headers exchange matches.
    pub arguments: Headers,
}

/// The destination of a binding.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Destination {
    /// A queue, by id, so that a new queue of the same name inherits nothing.
    Queue(QueueId),
    /// An exchange, by name.
    Exchange(String),
}

impl Binding {
    /// The catalog document kind of a binding.
    pub const KIND: &str = "binding";

    /// Returns the key of the binding's document in `app`. Equal bindings have equal keys.
    pub fn to_document_key(&self, app: &str) -> DocumentKey {
        let text = serde_json::to_vec(self).expect("a binding is plain data");
        let digest = siphasher::sip128::SipHasher24::new().hash(&text).as_u128();
        DocumentKey::new(Self::KIND, app, &format!("{digest:032x}"))
    }

    fn matches_headers(&self, headers: &Headers) -> bool {
        let mode = self.arguments.get("x-match").and_then(Header::as_str).unwrap_or("all");
        let includes_x_headers = mode.ends_with("-with-x");
        let conditions = self
            .arguments
            .iter()
            .filter(|(name, _)| *name != "x-match" && (includes_x_headers || !name.starts_with("x-")));
        let mut results = conditions
            .map(|(name, expected)| headers.get(name).is_some_and(|actual| is_header_match(actual, expected)));
        if mode.starts_with("any") { results.any(|is_match| is_match) } else { results.all(|is_match| is_match) }
    }
}

fn is_header_match(actual: &Header, expected: &Header) -> bool {
    match (actual, expected) {
        (_, Header::Null) => true,
        (Header::Text(text), Header::Bytes(bytes)) | (Header::Bytes(bytes), Header::Text(text)) => text == bytes,
        _ => actual == expected,
    }
}

/// An index of one app's exchanges and bindings, updated incrementally from catalog documents.
#[derive(Default)]
pub(crate) struct Router {
    exchanges: HashMap<String, Arc<Exchange>>,
    by_source: HashMap<String, Bindings>,
    by_destination: HashMap<Destination, Vec<Arc<Binding>>>,
}

#[derive(Default)]
struct Bindings {
    by_key: HashMap<String, Vec<Arc<Binding>>>,
    patterns: PatternTrie,
}

/// Removes `binding` from the list at `key`. Returns true if the list became empty and was removed too.
fn remove_from_list<K: std::hash::Hash + Eq>(
    lists: &mut HashMap<K, Vec<Arc<Binding>>>,
    key: &K,
    binding: &Arc<Binding>,
) -> bool {
    let Some(list) = lists.get_mut(key) else { return false };
    list.retain(|other| !Arc::ptr_eq(other, binding));
    list.is_empty() && lists.remove(key).is_some()
}

impl Router {
    pub fn add_document(&mut self, document: &Document) {
        if document.key.kind == Exchange::KIND {
            self.exchanges.extend(document.parse_value().map(|exchange| (document.key.name.clone(), exchange)));
        } else if let Some(binding) = document.parse_value::<Binding>() {
            let bindings = self.by_source.entry(binding.source.clone()).or_default();
            bindings.patterns.insert(&binding.key);
            bindings.by_key.entry(binding.key.clone()).or_default().push(binding.clone());
            self.by_destination.entry(binding.destination.clone()).or_default().push(binding);
        }
    }

    pub fn remove_document(&mut self, document: &Document) {
        if document.key.kind == Exchange::KIND {
            self.exchanges.remove(&document.key.name);
        } else if let Some(binding) = document.parse_value::<Binding>() {
            remove_from_list(&mut self.by_destination, &binding.destination, &binding);
            let Some(bindings) = self.by_source.get_mut(&binding.source) else { return };
            if remove_from_list(&mut bindings.by_key, &binding.key, &binding) {
                bindings.patterns.remove(&binding.key);
            }
            if bindings.by_key.is_empty() {
                self.by_source.remove(&binding.source);
            }
        }
    }

    pub fn get_exchange(&self, name: &str) -> Option<&Exchange> {
        self.exchanges.get(name).map(Arc::as_ref).or_else(|| Exchange::get_built_in(name))
    }

    pub fn iter_bindings_from(&self, exchange: &str) -> impl Iterator<Item = &Arc<Binding>> + use<'_> {
        self.by_source.get(exchange).into_iter().flat_map(|bindings| bindings.by_key.values().flatten())
    }

    pub fn get_bindings_to(&self, destination: &Destination) -> &[Arc<Binding>] {
        self.by_destination.get(destination).map_or(&[], Vec::as_slice)
    }

    /// Returns the sorted, distinct ids of the queues that a publish reaches through exchanges that pass
    /// `is_included`. `find_queue_id` resolves a routing key of the default exchange.
    pub fn route_message(
        &self,
        exchange: &str,
        keys: &[String],
        headers: &Headers,
        find_queue_id: impl Fn(&str) -> Option<QueueId>,
        is_included: impl Fn(&Exchange) -> bool,
    ) -> Vec<QueueId> {
        let mut queue_ids = Vec::new();
        // Exchange-to-exchange bindings can form cycles. The first exchange is kept out of both collections, so that
        // the usual publish, which visits no other, allocates neither.
        let mut pending_names = Vec::new();
        let mut visited_names = HashSet::default();
        let mut next_name = Some(exchange);
        while let Some(name) = next_name {
            if name.is_empty() {
                queue_ids.extend(keys.iter().filter_map(|key| find_queue_id(key)));
            } else if let Some(current) = self.get_exchange(name).filter(|current| is_included(current)) {
                let mut has_match = false;
                self.visit_matching_bindings(name, current.kind, keys, headers, |binding| {
                    has_match = true;
                    match &binding.destination {
                        Destination::Queue(id) => queue_ids.push(*id),
                        Destination::Exchange(name) => pending_names.push(name.as_str()),
                    }
                });
                if !has_match && let Some(alternate) = &current.alternate {
                    pending_names.push(alternate.as_str());
                }
            }
            next_name = std::iter::from_fn(|| pending_names.pop())
                .find(|name| *name != exchange && visited_names.insert(*name));
        }
        queue_ids.sort_unstable();
        queue_ids.dedup();
        queue_ids
    }

    fn visit_matching_bindings<'a>(
        &'a self,
        exchange: &str,
        kind: ExchangeKind,
        keys: &[String],
        headers: &Headers,
        visit: impl FnMut(&'a Arc<Binding>),
    ) {
        let Some(Bindings { by_key, patterns }) = self.by_source.get(exchange) else { return };
        let all_bindings = by_key.values().flatten();
        match kind {
            ExchangeKind::Direct => keys.iter().filter_map(|key| by_key.get(key)).flatten().for_each(visit),
            ExchangeKind::Fanout => all_bindings.for_each(visit),
            ExchangeKind::Headers => all_bindings.filter(|binding| binding.matches_headers(headers)).for_each(visit),
            ExchangeKind::Topic => {
                keys.iter()
                    .flat_map(|key| patterns.find_matches(key))
                    .flat_map(|pattern| &by_key[pattern])
                    .for_each(visit);
            }
        }
    }
}
