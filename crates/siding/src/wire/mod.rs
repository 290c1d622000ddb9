//! The JSON types of the native API, shared by the server and its clients.

/// Declares a struct of the native API. A field marked `?` is optional in input, and omitted at its default value.
macro_rules! wire_struct {
    ($(#[$attribute:meta])* $name:ident {
        $($(#[$field_attribute:meta])* $field:ident $(? $($optional:lifetime)?)?: $field_type:ty,)*
    }) => {
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
        $(#[$attribute])*
        pub struct $name {
            $(
                $(#[$field_attribute])*
                $($($optional)? #[serde(default, skip_serializing_if = "siding_core::json_fields::is_default")])?
                pub $field: $field_type,
            )*
        }
    };
}

mod message;
mod problem;
mod push;
mod queue;
mod settings;
mod settle;

pub use message::{Affected, MessageList, MessageView, ReserveRequest};
pub use problem::Problem;
pub use push::{PushRequest, PushResponse, PushResult};
pub use queue::{Caller, QueueList, QueueView};
pub use settings::{apply_settings_patch, compute_settings_patch};
pub use settle::{SettleAction, SettleRequest, SettleResponse, Settlement};
pub use siding_core::{Base64, NewMessage, Seconds};
