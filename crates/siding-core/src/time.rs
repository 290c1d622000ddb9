//! Timestamps and clocks.

use std::{
    cell::RefCell,
    fmt,
    ops::Add,
    str::FromStr,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use tokio::sync::watch;

use crate::Error;

/// A point in time, in microseconds since the Unix epoch. It prints and parses as RFC 3339.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(value_type = String, format = DateTime))]
pub struct Timestamp(i64);

impl Timestamp {
    /// The maximum timestamp. Addition saturates at it.
    pub const NEVER: Self = Self(i64::MAX);
    /// The Unix epoch.
    pub const EPOCH: Self = Self(0);

    /// The time that is `micros` after the epoch.
    pub const fn from_micros(micros: i64) -> Self {
        Self(micros)
    }

    /// Microseconds since the epoch.
    pub const fn as_micros(self) -> i64 {
        self.0
    }

    /// Whole milliseconds since the epoch.
    pub const fn as_millis(self) -> i64 {
        self.0 / 1_000
    }

    /// Whole seconds since the epoch.
    pub const fn as_secs(self) -> i64 {
        self.0 / 1_000_000
    }

    /// Returns the duration from `earlier` to `self`, or zero if `earlier` is later.
    pub fn duration_since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).max(0).unsigned_abs())
    }

    pub(crate) fn to_finite(self) -> Option<Self> {
        (self != Self::NEVER).then_some(self)
    }
}

pub(crate) fn to_micros(duration: Duration) -> i64 {
    i64::try_from(duration.as_micros()).unwrap_or(i64::MAX)
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(to_micros(duration)))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self(time.duration_since(UNIX_EPOCH).map_or(0, to_micros))
    }
}

impl From<Timestamp> for SystemTime {
    fn from(time: Timestamp) -> Self {
        UNIX_EPOCH + time.duration_since(Timestamp::EPOCH)
    }
}

impl From<jiff::Timestamp> for Timestamp {
    fn from(time: jiff::Timestamp) -> Self {
        Self(time.as_microsecond())
    }
}

impl From<Timestamp> for jiff::Timestamp {
    fn from(time: Timestamp) -> Self {
        Self::from_microsecond(time.0).unwrap_or(if time.0 < 0 { Self::MIN } else { Self::MAX })
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&jiff::Timestamp::from(*self), f)
    }
}

impl fmt::Debug for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Timestamp {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let build_error = |error| Error::invalid(format_args!("{text:?} is not an RFC 3339 timestamp: {error}"));
        text.parse::<jiff::Timestamp>().map(Self::from).map_err(build_error)
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        thread_local! {
            /// A direct-mapped cache. The messages of a batch share a few timestamps, and formatting one costs as much
            /// as serializing the rest of a message.
            static RECENT: RefCell<[(Timestamp, String); 16]> = RefCell::default();
        }
        if !serializer.is_human_readable() {
            return serializer.serialize_i64(self.0);
        }
        RECENT.with_borrow_mut(|recent| {
            // Fibonacci hashing: the top four bits of the product select one of the 16 entries.
            let index = (self.0.cast_unsigned().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 60) as usize;
            let (time, text) = &mut recent[index];
            if time != self || text.is_empty() {
                *time = *self;
                *text = self.to_string();
            }
            serializer.serialize_str(text)
        })
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
        } else {
            i64::deserialize(deserializer).map(Self)
        }
    }
}

/// An absolute time, or one that is relative to the store's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    /// This duration after the store commits the change.
    After(Duration),
    /// At this time.
    At(Timestamp),
}

impl When {
    /// Returns the absolute time, given the store's time `now`.
    #[inline]
    pub fn to_timestamp(self, now: Timestamp) -> Timestamp {
        match self {
            Self::After(duration) => now + duration,
            Self::At(time) => time,
        }
    }
}

/// A store's time source: the system clock by default, or a manual clock for tests.
#[derive(Clone, Debug, Default)]
pub struct Clock(Option<watch::Sender<Timestamp>>);

impl Clock {
    /// Creates a clock that stays at `start` until it is advanced. Clones share their time.
    pub fn manual(start: impl Into<Timestamp>) -> Self {
        Self(Some(watch::Sender::new(start.into())))
    }

    /// The current time.
    #[inline]
    pub fn now(&self) -> Timestamp {
        self.get_manual_time().unwrap_or_else(|| SystemTime::now().into())
    }

    /// Moves a manual clock forward.
    ///
    /// # Panics
    /// If this is the system's clock.
    pub fn advance(&self, duration: Duration) {
        self.0.as_ref().expect("only a manual clock can be advanced").send_modify(|now| *now = *now + duration);
    }

    #[inline]
    pub(crate) fn get_manual_time(&self) -> Option<Timestamp> {
        self.0.as_ref().map(|time| *time.borrow())
    }

    /// Sleeps until `time`, but can return earlier, so the caller must read the clock again.
    pub(crate) async fn sleep_until_or_recheck(&self, now: Timestamp, time: Timestamp) {
        /// The wall clock can be set, or the machine suspended, during a sleep.
        const MAX_SLEEP: Duration = Duration::from_secs(1);
        match &self.0 {
            // `wait_for` fails only when the sender is dropped, and `self` owns it.
            Some(manual) => drop(manual.subscribe().wait_for(|now| *now >= time).await),
            None => tokio::time::sleep(time.duration_since(now).min(MAX_SLEEP)).await,
        }
    }
}

/// Serializes a [`Duration`] as a number of seconds.
pub(crate) mod seconds {
    use super::{Deserialize, Deserializer, Duration, Serializer, de};

    pub fn serialize<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
        match duration.subsec_nanos() {
            0 => serializer.serialize_u64(duration.as_secs()),
            _ => serializer.serialize_f64(duration.as_secs_f64()),
        }
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
        let seconds = f64::deserialize(deserializer)?;
        Duration::try_from_secs_f64(seconds)
            .map_err(|_| de::Error::custom(format_args!("expected a number of seconds from 0 to 1e19, got {seconds}")))
    }

    pub mod optional {
        use serde::Serialize;

        use super::{Deserialize, Deserializer, Duration, Serializer};

        #[derive(Serialize, Deserialize)]
        struct Seconds(#[serde(with = "super")] Duration);

        pub fn serialize<S: Serializer>(duration: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
            duration.map(Seconds).serialize(serializer)
        }

        pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
            Ok(Option::<Seconds>::deserialize(deserializer)?.map(|seconds| seconds.0))
        }
    }
}
