//! Responses that describe queues and the caller.

use siding_core::engine::Activity;

use crate::{Counts, QueueSettings, Timestamp};

wire_struct! {
    /// A queue and its current state.
    QueueView {
        /// The name of the queue's app.
        app: String,
        /// The queue's name.
        name: String,
        /// The creation time.
        created_at: Timestamp,
        /// The message counts by state.
        counts: Counts,
        /// The counters of the responding node.
        activity: Activity,
        /// The settings. A list of queues omits them.
        #[serde(serialize_with = "super::settings::serialize_response_settings")]
        #[serde(deserialize_with = "super::settings::deserialize_known_settings")]
        settings?: Option<QueueSettings>,
        /// Whether deliveries are paused.
        paused: bool,
    }
}

wire_struct! {
    /// A page of queues.
    QueueList {
        /// The queues, by app and name.
        queues: Vec<QueueView>,
        /// Pass it as `after` for the next page.
        next?: Option<String>,
    }
}

wire_struct! {
    /// The authenticated identity of a request.
    Caller {
        /// The login's name, or `admin`. Anonymous callers have none.
        user?: Option<String>,
        /// The only app that the login can access. The admin has none.
        app?: Option<String>,
    }
}
