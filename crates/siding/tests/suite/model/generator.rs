//! Random queue settings, messages and settlements.

use std::{fmt, ops::Range, time::Duration};

use fastrand::Rng;
use siding::{Backoff, Message, Overflow, QueueSettings, Quota, Rate, Verdict};

/// The constant backoff of every queue. Exponential backoff has jitter, which the model cannot predict.
pub const BACKOFF: Duration = Duration::from_secs(7);

/// Everything about a message that a rule depends on.
#[derive(Clone, Default)]
pub struct MessageSpec {
    /// Unique within a seed. It is also the prefix of the body.
    pub number: u32,
    pub size: u64,
    pub priority: u8,
    pub group: Option<u8>,
    pub delay: Option<Duration>,
    pub expire_after: Option<Duration>,
    pub key: Option<KeySpec>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeySpec {
    Dedupe(u8),
    Unique(u8),
}

impl MessageSpec {
    pub fn build_body(&self) -> String {
        format!("{:<width$}", self.number, width = self.size as usize)
    }

    pub fn build_message(&self) -> Message {
        let mut message = Message::from(self.build_body()).priority(self.priority);
        if let Some(group) = self.group {
            message = message.group(format!("group-{group}"));
        }
        if let Some(delay) = self.delay {
            message = message.delay(delay);
        }
        if let Some(expire_after) = self.expire_after {
            message = message.expire_after(expire_after);
        }
        // Both kinds of key use the same text, because neither may match the other.
        match self.key {
            Some(KeySpec::Dedupe(key)) => message.dedupe(key.to_string()),
            Some(KeySpec::Unique(key)) => message.unique(key.to_string()),
            None => message,
        }
    }
}

/// Omits default values, to keep the operation log short.
impl fmt::Debug for MessageSpec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "#{} {}B", self.number, self.size)?;
        if self.priority > 0 {
            write!(formatter, " priority={}", self.priority)?;
        }
        if let Some(group) = self.group {
            write!(formatter, " group={group}")?;
        }
        if let Some(delay) = self.delay {
            write!(formatter, " delay={delay:?}")?;
        }
        if let Some(expire_after) = self.expire_after {
            write!(formatter, " expire_after={expire_after:?}")?;
        }
        if let Some(key) = self.key {
            write!(formatter, " {key:?}")?;
        }
        Ok(())
    }
}

pub struct Generator {
    pub rng: Rng,
    message_count: u32,
    /// Few groups give each a backlog; many groups give a long round-robin cycle.
    group_count: u8,
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let group_count = rng.u8(2..14);
        Self { rng, message_count: 0, group_count }
    }

    /// Returns true with a probability of `percent` in 100.
    pub fn draw_bool(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    pub fn draw_duration(&mut self, seconds: Range<u64>) -> Duration {
        Duration::from_secs(self.rng.u64(seconds))
    }

    fn draw_option<T>(&mut self, percent: u8, draw_value: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.draw_bool(percent).then(|| draw_value(self))
    }

    /// Draws a single item, a small batch, or a batch of up to `max_size` items.
    pub fn draw_batch_size(&mut self, max_size: usize) -> usize {
        match self.rng.u8(..4) {
            0 => 1,
            1 | 2 => self.rng.usize(2..=12),
            _ => self.rng.usize(2..=max_size),
        }
    }

    pub fn draw_quota(&mut self) -> Option<Quota> {
        let max_bytes = self.draw_option(40, |generator| generator.rng.u64(8_000..40_000))?;
        Some(Quota { name: "shared".to_owned(), max_bytes: Some(max_bytes), max_memory_bytes: None })
    }

    /// Draws each setting independently, so that the seeds cover combinations of rules.
    pub fn draw_settings(&mut self) -> QueueSettings {
        let mut settings = QueueSettings::default();
        settings.backoff = Backoff::constant(BACKOFF);
        settings.max_redeliveries = self.draw_option(85, |generator| generator.rng.u32(..3));
        settings.count_every_delivery = self.draw_bool(25);
        settings.strict_receipts = self.draw_bool(25);
        settings.ordered = self.draw_bool(35);
        settings.delay = self.draw_option(20, |generator| generator.draw_duration(1..8)).unwrap_or_default();
        settings.dedupe_window = self.draw_option(90, |generator| generator.draw_duration(10..120)).unwrap_or_default();
        settings.dedupe_per_group = self.draw_bool(50);
        settings.retention = self.draw_option(50, |generator| generator.draw_duration(30..200));
        settings.expire_in_flight = self.draw_bool(50);
        settings.dead_letter_dropped = self.draw_bool(50);
        settings.max_messages = self.draw_option(50, |generator| generator.rng.u64(15..130));
        settings.max_bytes = self.draw_option(50, |generator| generator.rng.u64(3_000..20_000));
        settings.limits_count_in_flight = self.draw_bool(50);
        settings.overflow = if self.draw_bool(45) { Overflow::DropOldest } else { Overflow::Refuse };
        settings.max_in_flight = self.draw_option(30, |generator| generator.rng.u32(1..50));
        settings.max_in_flight_per_group = self.draw_option(40, |generator| generator.rng.u32(1..5));
        settings.rate = self.draw_option(40, |generator| {
            let deliveries = generator.rng.u32(1..30);
            Rate { deliveries, period: generator.draw_duration(2..30) }
        });
        settings
    }

    /// Draws the messages of one push. On Postgres, consecutive messages with the same options share a row of up to 63,
    /// so batches range from uniform ones that fill several rows to ones in which every message differs.
    pub fn draw_messages(&mut self) -> Vec<MessageSpec> {
        let is_uniform = self.draw_bool(40);
        let batch_size = self.draw_batch_size(if is_uniform { 140 } else { 30 });
        let varies_group = self.draw_bool(50);
        let has_keys = self.draw_bool(50);
        let key_range = if self.draw_bool(70) { 10 } else { 200 };
        let mut message = self.draw_message_options();
        let mut messages = Vec::new();
        for _ in 0..batch_size {
            if !is_uniform && self.draw_bool(50) {
                message = self.draw_message_options();
            }
            if varies_group {
                message.group = self.draw_group();
            }
            message.key = match message.key {
                Some(KeySpec::Dedupe(_)) if has_keys => Some(KeySpec::Dedupe(self.rng.u8(..key_range))),
                Some(KeySpec::Unique(_)) if has_keys => Some(KeySpec::Unique(self.rng.u8(..key_range))),
                _ => None,
            };
            self.message_count += 1;
            message.number = self.message_count;
            message.size = self.rng.u64(8..400);
            messages.push(message.clone());
        }
        messages
    }

    fn draw_group(&mut self) -> Option<u8> {
        self.draw_option(75, |generator| generator.rng.u8(..generator.group_count))
    }

    fn draw_message_options(&mut self) -> MessageSpec {
        MessageSpec {
            priority: self.draw_option(35, |generator| generator.rng.u8(1..3)).unwrap_or(0),
            group: self.draw_group(),
            delay: self.draw_option(25, |generator| generator.draw_duration(0..30)),
            expire_after: self.draw_option(35, |generator| generator.draw_duration(1..60)),
            key: match self.rng.u8(..5) {
                0 | 1 => Some(KeySpec::Dedupe(0)),
                2 | 3 => Some(KeySpec::Unique(0)),
                _ => None,
            },
            ..MessageSpec::default()
        }
    }

    pub fn draw_verdict(&mut self) -> Verdict {
        let duration = self.draw_duration(0..20);
        match self.rng.u8(..13) {
            0 => Verdict::Defer(Duration::ZERO),
            1 => Verdict::Defer(duration),
            2 => Verdict::Extend(duration),
            3 => Verdict::ExtendRunning(duration),
            4 => Verdict::Hide(duration),
            5 => Verdict::Fail { error: "handler failed".into(), delay: Some(duration) },
            6 | 7 => Verdict::Fail { error: "handler failed".into(), delay: None },
            8 => Verdict::Reject("invalid payload".into()),
            _ => Verdict::Delete,
        }
    }
}
