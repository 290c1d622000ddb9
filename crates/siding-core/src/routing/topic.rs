use foldhash::HashMap;
use smallvec::{SmallVec, smallvec};

/// A trie of topic patterns. A key is matched against all of them in one pass over its words, without backtracking.
#[derive(Default)]
pub struct PatternTrie {
    /// The pattern that ends at this node.
    pattern: Option<String>,
    children: HashMap<String, PatternTrie>,
    /// Whether the edge to this node is `#`, so that the node also consumes any further word.
    is_multi_wildcard: bool,
}

type NodeSet<'a> = SmallVec<[&'a PatternTrie; 8]>;

/// The empty key has no words, but empty words between dots count.
fn split_words(key: &str) -> impl Iterator<Item = &str> {
    key.split('.').filter(move |_| !key.is_empty())
}

impl PatternTrie {
    pub fn insert(&mut self, pattern: &str) {
        let mut node = self;
        for word in split_words(pattern) {
            node = node
                .children
                .entry(word.to_owned())
                .or_insert_with(|| Self { is_multi_wildcard: word == "#", ..Self::default() });
        }
        node.pattern = Some(pattern.to_owned());
    }

    pub fn remove(&mut self, pattern: &str) {
        self.remove_path(&mut split_words(pattern));
    }

    /// Removes the pattern at the end of `words`, and any nodes that become empty. Returns whether this node is empty.
    fn remove_path<'a>(&mut self, words: &mut impl Iterator<Item = &'a str>) -> bool {
        match words.next() {
            None => self.pattern = None,
            Some(word) => {
                if self.children.get_mut(word).is_some_and(|child| child.remove_path(words)) {
                    self.children.remove(word);
                }
            }
        }
        self.pattern.is_none() && self.children.is_empty()
    }

    /// Returns the patterns that match `key`, by simulating the trie as a nondeterministic automaton.
    pub fn find_matches<'a>(&'a self, key: &str) -> impl Iterator<Item = &'a String> + use<'a> {
        let mut nodes = add_empty_wildcard_matches(smallvec![self]);
        for word in split_words(key) {
            let get_successors = |node: &'a Self| {
                [node.children.get(word), node.children.get("*"), node.is_multi_wildcard.then_some(node)]
            };
            nodes = add_empty_wildcard_matches(nodes.into_iter().flat_map(get_successors).flatten().collect());
        }
        nodes.into_iter().filter_map(|node| node.pattern.as_ref())
    }
}

/// Adds the nodes that a `#` reaches by matching zero words, and removes duplicates.
fn add_empty_wildcard_matches(mut nodes: NodeSet<'_>) -> NodeSet<'_> {
    let mut index = 0;
    while let Some(node) = nodes.get(index) {
        nodes.extend(node.children.get("#"));
        index += 1;
    }
    nodes.sort_unstable_by_key(|node| std::ptr::from_ref(*node));
    nodes.dedup_by_key(|node| std::ptr::from_ref(*node));
    nodes
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn is_match(pattern: &[&str], key: &[&str]) -> bool {
        match (pattern, key) {
            (["#", rest @ ..], _) => (0..=key.len()).any(|skipped| is_match(rest, &key[skipped..])),
            ([expected, rest @ ..], [word, key @ ..]) => (*expected == "*" || expected == word) && is_match(rest, key),
            _ => pattern.is_empty() && key.is_empty(),
        }
    }

    #[test]
    fn trie_agrees_with_backtracking_after_inserts_and_removals() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut generate_key = |vocabulary: &[&str]| {
            (0..random.usize(..5)).map(|_| vocabulary[random.usize(..vocabulary.len())]).collect::<Vec<_>>().join(".")
        };
        let mut trie = PatternTrie::default();
        let mut patterns = BTreeSet::new();
        for _ in 0..2000 {
            let pattern = generate_key(&["a", "b", "", "*", "#"]);
            if patterns.remove(&pattern) {
                trie.remove(&pattern);
            } else {
                trie.insert(&pattern);
                patterns.insert(pattern);
            }
            let key = generate_key(&["a", "b", "", "*"]);
            let key_words: Vec<_> = split_words(&key).collect();
            let expected =
                patterns.iter().filter(|pattern| is_match(&split_words(pattern).collect::<Vec<_>>(), &key_words));
            assert_eq!(trie.find_matches(&key).collect::<BTreeSet<_>>(), expected.collect(), "key {key:?}");
        }
    }
}
