//! Publishing. A message passes through these modules in order:
//!
//! 1. [`flow_control`] admits it, and accounts for its memory.
//! 2. [`assembly`] joins its method, header and body frames.
//! 3. [`routing`] finds its target queues when the header arrives.
//! 4. [`batch`] commits it together with the other publishes of the same socket read.
//! 5. [`confirms`] reports the result to the client.

mod assembly;
mod batch;
mod confirms;
mod flow_control;
mod routing;

pub use assembly::{PublishMode, Publisher};
pub use batch::PublishPipeline;
pub use routing::CatalogState;
